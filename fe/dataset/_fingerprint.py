"""Short facts that tell whether a data set is the one that a run began with."""

import ctypes
import dis
import functools
import inspect
import io
import itertools
import os
from collections import UserDict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from types import CodeType
from typing import Any

import numpy as np

from fe._core.files import is_uri
from fe._core.members import attributes_of, items_in, package_of, put_attributes, put_items
from fe._core.part import is_ours
from fe._core.seeds import derive
from fe._state.identity import VARIES
from fe.backend._dispatch import framework_name, to_number
from fe.dataset._composed import BatchDataset, Composed, ExtendDataset, Grouped, InterleaveDataset, OpDataset
from fe.dataset._digest import column_facts, digest, is_array, is_path, spaced
from fe.dataset._foreign import is_data_loader, sampler_of
from fe.dataset._samples import is_indexed, is_source, to_sample
from fe.dataset._stream import GeneratorDataset
from fe.dataset.combined_dataset import CombinedDataset
from fe.dataset.dataset import FEDataset, InMemoryDataset, _Selection
from fe.dataset.dir_dataset import SiameseDirDataset
from fe.dataset.numpy_dataset import is_table
from fe.op.numpyop._draws import seeding
from fe.op.numpyop._generators import generators_of

__all__ = ["VARIES", "fingerprint"]

_LAST, _MEMBERS, _DEPTH = 8, 64, 8
_READERS = ("__getitem__", "__iter__", "__next__")
_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault", "move_to_end", "fill"}
_BOOKKEEPING = {"_columns", "_kept_rows", "__fe_splits__", "_lines", "__fe_path__", "__fe_class_labels__"}
"""The attributes of fe's own data sets that say where rows came from, or have a fact of their own."""


def fingerprint(dataset: Any) -> dict[str, str]:
    """Short facts about a data set, by name, which change when its rows, their order or its class names do.

    They are the same in every process, and wherever the data's folder lies. A fact that is `VARIES` is not to be
    compared. No item of a stream is read, and the data set and all generators are left as they were.

    A data set that computes its samples is known by the attributes that hold its rows, but for those that reading
    writes to or that have "cache" in their name, and by its last 8 samples, each read under two seeds. The cost of a
    column is bounded:

    - Numbers are hashed whole up to 32 MiB. Beyond that, 8 KiB from the middle of 1,024 evenly spaced rows, and up to
      1 GiB also a few from the middle of every row.
    - Texts and paths are hashed whole up to 2 million rows and 64 MiB. Beyond that, 1,024 evenly spaced ones.
    - Paths count from their common folder, and 1,024 evenly spaced files by their size. No file is opened.
      In a store, those sizes come from listings of folders, or else from a request each. No web host is asked.
    - Other values, such as arrays of unequal shape, are hashed in evenly spread rows, up to 32 MiB or 32,768 values.
    - Of a list of data sets, 64 evenly spaced ones are looked into, and the others count by their length.

    Args:
        dataset: Anything that a Pipeline reads, after `as_dataset`.
    """
    return _facts(dataset, True, ())


def _facts(dataset: Any, read: bool, above: tuple[int, ...]) -> dict[str, str]:
    """The facts of a data set that lies inside those whose ids are `above`. With `read`, those of samples too."""
    if id(dataset) in above or len(above) > _DEPTH:
        return {}
    above += (id(dataset),)
    if is_source(dataset):
        return _source_facts(dataset, above)
    if isinstance(dataset, GeneratorDataset) or not is_indexed(dataset):
        return _stream_facts(dataset, read, above)
    if type(dataset) in (list, tuple):
        return {"rows": str(len(dataset)), **_column("samples", dataset, ())}
    source = dataset._unsplit() if isinstance(dataset, _Selection) else dataset
    computes = isinstance(source, OpDataset) or not is_ours(type(source).__getitem__)
    facts = {} if isinstance(dataset, Grouped) else {"rows": str(len(dataset))}
    facts |= _class_names(source)
    if isinstance(dataset, FEDataset) and dataset._kept_rows is not None:
        facts |= column_facts("rows of the split", dataset._kept_rows)
    if isinstance(source, InMemoryDataset):
        for key, column in getattr(source, "_columns", {}).items():
            facts |= _column(f"column {key!r}", column, _folders(source))
    elif isinstance(source, SiameseDirDataset):
        facts |= column_facts("paths", source._paths) | column_facts("class sizes", source._class_sizes)
        facts |= {"keys": str(source._pair_keys), "percent_matching_data": str(float(source._matching))}
    elif isinstance(source, Composed | CombinedDataset):
        members = source.datasets if isinstance(source, Composed) else source._datasets
        facts |= _layout(source) | _members("data set", members, read and not computes, above)
    if computes and not is_ours(type(source)):
        facts |= _attribute_facts(source, len(source), above)
    if computes and read and not isinstance(dataset, Grouped) and not _holds_stream(dataset, 0):
        facts |= _sample_facts(dataset)
    return facts


def _source_facts(source: Any, above: tuple[int, ...]) -> dict[str, str]:
    if callable(getattr(source, "fingerprint", None)):
        facts = {str(name): str(text) for name, text in source.fingerprint().items()}
    else:
        facts = _attribute_facts(source, 1, above)
    if isinstance(source, FEDataset) and source._kept_rows is not None:
        facts |= column_facts("rows of the split", source._kept_rows)
    return {"class": type(source).__name__} | facts


def _stream_facts(stream: Any, read: bool, above: tuple[int, ...]) -> dict[str, str]:
    if isinstance(stream, GeneratorDataset):
        return {"class": type(stream).__name__, "samples_per_epoch": str(len(stream))}
    if framework_name(stream) == "tf" and hasattr(stream, "element_spec"):
        size = int(stream.cardinality())
        return {"class": "tf.data.Dataset", "items": str(size) if size >= 0 else VARIES}
    facts = {"class": type(stream).__name__}
    if not is_data_loader(stream):
        return facts | _class_names(stream) | _attribute_facts(stream, 1, above)
    batches = stream if stream.batch_sampler is None else stream.batch_sampler
    facts |= {name: str(getattr(batches, name, None)) for name in ("batch_size", "drop_last")}
    sampler = sampler_of(stream)
    facts["sampler"] = type(sampler).__name__
    chosen = {name: getattr(sampler, name, None) for name in ("indices", "weights")}
    for name, rows in {**chosen, "rows": sampler if isinstance(sampler, Sequence | np.ndarray) else None}.items():
        if rows is not None and name not in _written_by_reading(type(sampler)):  # type: ignore[arg-type]
            facts |= _column(f"sampler's {name}", rows, ())
    return facts | _facts(stream.dataset, read, above) | {"class": facts["class"]}


def _layout(dataset: Composed | CombinedDataset) -> dict[str, str]:
    """How a data set draws from its members."""
    settings: dict[str, Any] = {}
    if isinstance(dataset, BatchDataset):
        settings = {"num_samples": dataset.num_samples, "probability": dataset.probability}
    elif isinstance(dataset, InterleaveDataset):
        settings = {"names": dataset.__fe_names__, "pattern": dataset.pattern, "batch sizes": dataset._batch_sizes}
    elif isinstance(dataset, ExtendDataset):
        settings = {"length": dataset.spoof_length}
    elif isinstance(dataset, OpDataset):
        settings = {"ops": [type(op).__name__ for op in dataset.ops], "mode": dataset.mode}
    return {"class": type(dataset).__name__} | {name: _short(value) for name, value in settings.items()}


def _members(name: str, members: Sequence[Any], read: bool, above: tuple[int, ...]) -> dict[str, str]:
    facts = {}
    if len(members) > _MEMBERS:
        facts[f"rows of each {name}"] = digest([len(member) if is_indexed(member) else 0 for member in members])
    for number in spaced(len(members), _MEMBERS):
        facts |= _under(f"{name} {number}", _facts(members[number], read, above))
    return facts


def _under(prefix: str, facts: dict[str, str]) -> dict[str, str]:
    return {f"{prefix}: {name}": text for name, text in facts.items()}


def _short(value: Any) -> str:
    """`value` as text. A long one is cut, and ends in a digest of the whole."""
    text = str(value)
    return text if len(text) <= 100 else f"{text[:80]}… {digest(text)}"


def _class_names(dataset: Any) -> dict[str, str]:
    """The names in the order of their labels, or with their labels where those do not count from 0."""
    held = "mapping" if isinstance(dataset, SiameseDirDataset) else "__fe_class_labels__"
    for attribute in (held, "class_to_idx", "classes", "class_names"):
        found = inspect.getattr_static(dataset, attribute, None)
        if isinstance(found, list | tuple) or (isinstance(found, np.ndarray) and found.ndim == 1):
            return {"class names": _short([_shown(name) for name in found])}
        if isinstance(found, dict):
            labels = dict(sorted(((_shown(name), _shown(label)) for name, label in found.items()), key=str))
            if all(type(label) is int for label in labels.values()) and set(labels.values()) == set(range(len(labels))):
                return {"class names": _short(sorted(labels, key=labels.__getitem__))}
            return {"class names": _short(labels)}
    return {}


def _shown(value: Any) -> Any:
    """A class's name or label in a form whose text is the same in every process."""
    if is_array(value) and not value.shape:
        value = to_number(value).item()
    plain = isinstance(value, int | float) or (isinstance(value, str) and not os.path.isabs(value))
    return value if plain else digest(value)


def _column(name: str, values: Any, folders: Sequence[str]) -> dict[str, str]:
    try:
        return column_facts(name, values, folders)
    except Exception:  # A value that cannot be read here, such as a sparse tensor or an array in a closed file.
        return {name: VARIES}


def _folders(dataset: Any) -> list[str]:
    """The folders that a data set's attributes name, such as `root`."""
    named = [value for _, value in sorted(attributes_of(dataset).items()) if isinstance(value, str | os.PathLike)]
    return [os.fsdecode(value) for value in named if is_uri(value) or os.path.isdir(value)]


def _attribute_facts(dataset: Any, rows: int, above: tuple[int, ...]) -> dict[str, str]:
    """The facts of the attributes that hold an entry for each of `rows`, or files, or other data sets."""
    kind: type = type(dataset)
    skipped = _written_by_reading(kind) | (_BOOKKEEPING if isinstance(dataset, FEDataset) else set())
    if isinstance(dataset, Composed | CombinedDataset):
        skipped |= {"datasets", "_datasets"}
    facts: dict[str, str] = {}
    folders = _folders(dataset)
    for attribute, held in attributes_of(dataset).items():
        if attribute in skipped or "cache" in attribute.lower():
            continue
        for name, value in _holdings(attribute, held, rows, 0):
            if _is_dataset(value):
                facts |= _under(name, _facts(value, False, above))
            elif isinstance(value, list | tuple) and _is_dataset(value[0]):
                facts |= _members(name, value, False, above)
            else:
                facts |= _column(f"attribute {name}", value, folders)
    return facts


def _holdings(name: str, value: Any, rows: int, depth: int) -> Iterator[tuple[str, Any]]:
    """The columns, data sets and lists of data sets in `value`, by name. A column has at least `rows` entries."""
    if is_table(value):
        columns = zip(value.column_names, value.columns, strict=True) if not hasattr(value, "iloc") else value.items()
        yield from ((f"{name}[{key!r}]", column) for key, column in columns)
        if hasattr(value, "iloc") and value.index.dtype.kind not in "iu":
            yield f"{name}.index", value.index.to_numpy()
    elif is_array(value) or hasattr(type(value), "tocsr"):
        if len(value.shape or ()) and (value.shape[0] or 0) >= rows:
            yield name, value
    elif _is_dataset(value):
        yield name, value
    elif isinstance(value, dict | UserDict) and depth < 3:
        if len(value) <= _MEMBERS and len(value) != rows and not any(map(is_path, value)):
            for key, item in value.items():
                yield from _holdings(f"{name}[{_shown(key)!r}]", item, rows, depth + 1)
        elif rows <= len(value) <= 2**16 and value:
            yield name, sorted(value.items(), key=lambda pair: str(pair[0]))
    elif isinstance(value, list | tuple | range) and len(value) and depth < 3:
        if len(value) <= _LAST and all(is_array(item) and len(getattr(item, "shape", None) or ()) for item in value):
            yield from ((f"{name}[{number}]", item) for number, item in enumerate(value))
        elif len(value) >= rows or is_path(value[0]) or is_array(value[0]) or _is_dataset(value[0]):
            yield name, value
        elif len(value) <= _LAST:
            for number, item in enumerate(value):
                yield from _holdings(f"{name}[{number}]", item, rows, depth + 1)


def _is_dataset(value: Any) -> bool:
    """Whether `value` is a data set, and not plain data, or a transform that has a length too."""
    if is_array(value) or is_table(value):
        return False
    if any(kind.__name__.endswith(("Dataset", "DataLoader")) for kind in type(value).__mro__):
        return True
    library = package_of(type(value))
    plain = isinstance(value, Sequence | Mapping) or library in ("scipy", "pyarrow", "multiprocessing")
    return is_indexed(value) and not plain and not callable(value)


@functools.cache
def _written_by_reading(kind: type) -> frozenset[str]:
    """The attributes that a class's code writes to as it gives samples: caches, counters and buffers."""
    written = {
        name for base in kind.__mro__ for name, item in vars(base).items() if type(item) is functools.cached_property
    }
    waiting, seen = list(_READERS), set(_READERS)
    while waiting:
        name = waiting.pop()
        for member in [vars(base)[name] for base in kind.__mro__ if name in vars(base) and not is_ours(base)]:
            function = inspect.unwrap(member.fget if isinstance(member, property) and member.fget else member)
            if inspect.isfunction(function):
                for code in _codes(function.__code__):
                    written |= _written_by(code)
                    waiting += set(code.co_names) - seen
                    seen |= set(code.co_names)
    return frozenset(written)


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(found for inner in code.co_consts if isinstance(inner, CodeType) for found in _codes(inner))]


def _written_by(code: CodeType) -> set[str]:
    """Each `a` of `self.a = `, `self.a[i] = `, `self.a.append(...)` and `shuffle(self.a)` in a function."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]

    def start(step: dis.Instruction) -> tuple[int | None, int | None] | None:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    targets = {start(step) for step in steps if step.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")}
    written = set()
    for earlier, before, step, after in zip(steps[-1:] + steps, steps, steps[1:], steps[2:], strict=False):
        if step.opname == "STORE_ATTR" and ("self" in before.argrepr or before.opname == "SWAP"):
            written.add(step.argval)
        elif step.opname == "LOAD_ATTR" and "self" in before.argrepr:
            called = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _MUTATORS
            if called or start(step) in targets or "shuffle" in earlier.argrepr:
                written.add(step.argval)
    return written


def _holds_stream(value: Any, depth: int) -> bool:
    """Whether `value` is an iterator, or a data set that holds one, so that reading a sample may use up an item."""
    if isinstance(value, GeneratorDataset | Iterator):
        return not isinstance(value, io.IOBase)
    if depth > _DEPTH:
        return False
    if not depth or _is_dataset(value):
        return any(_holds_stream(item, depth + 1) for item in attributes_of(value).values())
    few = value[: _MEMBERS >> depth] if isinstance(value, list | tuple) else ()
    return any(_holds_stream(item, depth + 1) for item in few)


def _sample_facts(dataset: Any) -> dict[str, str]:
    """A fact for each key of each of the last samples, so that one which raises leaves the others comparable."""
    indices = range(max(len(dataset) - _LAST, 0), len(dataset))
    reads: dict[int, list[dict[str, str]]] = {index: [] for index in indices}
    # Half of the second reads follow the first, which shows a counter. Half start afresh, which shows a cached draw.
    with seeding(generators_of(dataset).values()) as seed:
        for turns in ([*indices, *indices[::2]], indices[1::2]):
            with _attributes_kept(dataset):
                for index in turns:
                    seed(derive("fingerprint", len(reads[index]), index))
                    try:
                        reads[index].append(_digests(dataset[index]))
                    except Exception:  # The loader names such a sample, or skips it.
                        continue
    pairs = {index: found for index, found in reads.items() if len(found) == 2}
    keys = dict.fromkeys(key for found in reads.values() for sample in found for key in sample)
    varying = {key for key in keys if any(first.get(key) != second.get(key) for first, second in pairs.values())}
    return {
        f"{key!r} of sample {index - len(dataset)}": (
            VARIES if key in varying or index not in pairs else pairs[index][0].get(key, "none")
        )
        for key, index in itertools.product(keys, indices)
    }


def _digests(item: Any) -> dict[str, str]:
    """A digest for each key of a sample. A relative path may start at the data's folder, so it counts by its name."""
    return {
        key: digest(os.path.basename(value) if is_path(value) and not os.path.isabs(value) else value)
        for key, value in to_sample(item).items()
    }


def _attributes_kept(dataset: Any) -> ExitStack:
    """A context that puts back the attributes of a data set and of its parts, and what their containers held."""
    stack, seen = ExitStack(), set()

    def visit(value: Any, package: str, depth: int) -> None:
        if id(value) in seen or depth > _DEPTH:
            return
        seen.add(id(value))
        own = package_of(type(value))
        if isinstance(value, list | tuple | deque | dict | set | bytearray | ctypes.Array):
            if not isinstance(value, tuple) and len(value) <= 2**21:
                stack.callback(put_items, value, items_in(value))
            for item in itertools.islice(value.values() if isinstance(value, dict) else value, _MEMBERS >> depth):
                visit(item, package, depth + 1)
        elif is_array(value):
            if _is_small_buffer(value):
                stack.callback(_put_values, to_number(value), to_number(value).copy())
        elif not isinstance(value, type) and (own == package or hasattr(type(value), "get_obj") or _is_dataset(value)):
            stack.callback(_reassign, value, held := attributes_of(value))
            for item in held.values():
                visit(item, own, depth + 1)

    visit(dataset, package_of(type(dataset)), 0)
    return stack


def _is_small_buffer(array: Any) -> bool:
    """Whether reading could write to an array in memory that is cheap to copy."""
    if framework_name(array) == "torch":
        return array.is_cpu and str(array.layout) == "torch.strided" and array.nbytes <= 2**23
    return type(array) is np.ndarray and array.flags.writeable and array.nbytes <= 2**23


def _put_values(array: np.ndarray, saved: np.ndarray) -> None:
    if array.tobytes() != saved.tobytes():
        array[...] = saved


def _reassign(holder: Any, attributes: dict[str, Any]) -> None:
    # If a file is closed, reading moved on to another, and the attributes that say which must stay true.
    if not any(getattr(value, "closed", None) is True for value in attributes.values()):
        put_attributes(holder, attributes)
