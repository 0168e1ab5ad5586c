"""Read every data set once, for its size, class balance and fingerprint, and for what the leakage check compares."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fe._core.files import as_text, files_under, is_uri, joined, locate, shown
from fe._core.secrets import mask_source
from fe._data.entry import DataEntry, named_sources
from fe._plan.node import walk
from fe._report.copies import BLANK, is_image_file, mean_sketch, sketch
from fe._report.hashes import FileHashes, digest_each, digest_of, is_hidden, sha
from fe._state.describe import describe_error
from fe.backend._dispatch import loaded_frameworks
from fe.dataset._columns import to_column
from fe.dataset._composed import ExtendDataset, Grouped, stream_of
from fe.dataset._composed import describe as file_of
from fe.dataset._lineage import class_labels_of, family, holds_labels, splits_of, table_files, take_columns
from fe.dataset._samples import to_sample
from fe.dataset._summary import describe_split, summarize
from fe.op.numpyop._draws import seeding
from fe.op.tensorop.model import ModelOp
from fe.summary import System

_BYTES_AT_ONCE = 2**24
_NOTHING = bytes(32)
_PATH = re.compile(r"(\S+ ){0,4}\S*(\w[/\\]\S*|\w\.[A-Za-z]\w{0,6})( \S+){0,2}|.*\w\.[a-z]\w{1,5}")
"""A text of a few words with a slash or a suffix, or of any length with a suffix at its end."""


@dataclass
class Scan:
    """One data set, read.

    Attributes:
        entry: What the record says of it.
        rows: The index of each sample that could be read.
        identities: For each of those, a hash of what the models get from it.
        singles: For each key that holds single numbers or short texts, its value in each of those.
        missing: The names in samples for which no file could be read, each with the first sample that has it.
        sketches: For each compared key that holds images, the `sketch` of each of those.
        doubts: For compared keys whose `identities` do not stand for all the content, why not.
    """

    entry: dict[str, Any]
    dataset: Any = None
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    identities: np.ndarray = field(default_factory=lambda: np.zeros(0, "S16"))
    singles: dict[str, list[Any]] = field(default_factory=dict)
    missing: dict[str, int] = field(default_factory=dict)
    sketches: dict[str, np.ndarray] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)

    def missing_text(self) -> str:
        """A sentence on the files that are missing. Empty if none is."""
        count, shown = len(self.missing), list(self.missing.items())[:3]
        examples = "; ".join(f"'{name}' in {file_of(self.dataset, at) or f'sample {at}'}" for name, at in shown)
        files = f"{count:,} file{'s' * (count > 1)} that {'are' if count > 1 else 'is'} missing or unreadable"
        return f"The {self.entry['label']} data names {files}: {examples}{'; …' * (count > 3)}." if count else ""


def scan_data(system: System, groups: Sequence[str], limit: int | None, hashes: FileHashes) -> list[Scan]:
    """Each data set of the Pipeline. One that is made of others for batching stands for those. It leaves no mark.

    Args:
        system: The run.
        groups: Keys such as "patient", besides "group" and those that a split was grouped by.
        limit: The most samples to read of each data set, evenly spaced.
        hashes: The files that were hashed so far.
    """
    pipeline = system.pipeline
    found = [
        (mode, ds_id, source, dataset)
        for mode, data in pipeline.runtime.data.items()
        for ds_id, source in dict.fromkeys(named_sources(data))
        for dataset in _leaves(source.dataset)
    ]
    grouped_by = {split["group"] for *_, dataset in found for split in splits_of(dataset)} - {None}
    reader = _Reader(system, {"group", *groups, *grouped_by}, limit, hashes, len({one[0] for one in found}) > 1)
    scans: list[Scan] = []
    with ExitStack() as stack:
        for framework in loaded_frameworks():
            if framework.in_use:
                stack.callback(framework.set_rng_state, framework.rng_state())
        for mode, ds_id, source, dataset in found:
            number = sum((scan.entry["mode"], scan.entry["ds_id"]) == (mode, ds_id) for scan in scans) + 1
            several = sum(other[:2] == (mode, ds_id) for other in found) > 1
            label = mode + f" {ds_id!r}" * bool(ds_id) + f" #{number}" * several
            entry: dict[str, Any] = {"label": label, "mode": mode, "ds_id": ds_id, "class": type(dataset).__name__}
            entry |= {"size": None, "read": 0, "fingerprint": None, "note": None}
            scans.append(Scan({**entry, "keys": {}, "compared": [], "groups": [], "splits": [], "files": {}}, dataset))
            try:
                reader.read(scans[-1], source)
            except Exception as error:
                scans[-1].entry["note"] = f"It could not be read: {describe_error(error)}"
        if types := _common_types(scans):
            for scan in (scan for scan in scans if scan.entry["read"]):
                reader.identify_as(scan, types)
    return scans


def _common_types(scans: Sequence[Scan]) -> dict[str, np.dtype]:
    """For each compared key whose numbers differ in type or rank between data sets, a type to compare them in."""
    forms: dict[str, set[tuple[str, int]]] = defaultdict(set)
    for entry in (scan.entry for scan in scans):
        for key in entry["keys"].keys() & entry["compared"]:
            about = entry["keys"][key]
            forms[key] |= {(name, len(about["shape"] or ())) for name in about["dtype"].split(" or ")}
    found = {}
    for key, some in forms.items():
        if len(some) > 1 and all(re.fullmatch(r"bool|(u?int|float)\d*", name) for name, _ in some):
            floats = [np.dtype(name) for name, _ in some if name.startswith("float")]
            found[key] = min(floats, key=lambda one: one.itemsize, default=np.dtype(np.int64))
    return found


def _leaves(dataset: Any) -> list[Any]:
    if not isinstance(dataset, Grouped | ExtendDataset):
        return [dataset]
    return list({id(leaf): leaf for inner in dataset.datasets for leaf in _leaves(inner)}.values())


def _model_inputs(system: System) -> set[str]:
    """The keys of a sample from which the inputs of the ModelOps are made."""
    sources: dict[str, set[str]] = {}
    found: set[str] = set()
    for op in walk([*system.pipeline.ops, *system.network.ops]):
        if op.__fe_spec__().body:
            continue
        read = {source for key in op.inputs for source in sources.get(key, {key})}
        found |= read if isinstance(op, ModelOp) else set()
        if list(op.inputs) != list(op.outputs):  # Otherwise each is taken to come from itself.
            sources |= {key: read | sources.get(key, {key}) for key in op.outputs}
    return found


class _Reader:
    def __init__(self, system: System, groups: set[str], limit: int | None, hashes: FileHashes, compares: bool) -> None:
        self._groups, self._limit, self._hashes = groups, limit, hashes
        self._inputs = _model_inputs(system)
        self._compares = compares
        """Whether several modes have data, so that images are worth decoding."""
        self._folders: dict[str, list[str]] = defaultdict(list)
        """For each key that an op opens as a file, the folders that it looks in."""
        for op in walk(system.pipeline.ops):
            if isinstance(folder := getattr(op, "parent_path", None), str | os.PathLike):
                for key in op.inputs:
                    self._folders[key].append(os.path.expanduser(folder))

    def read(self, scan: Scan, source: DataEntry) -> None:
        entry, dataset = scan.entry, scan.dataset
        if source.sequential or stream_of(dataset):
            entry["note"] = "It can only be read in order, so it has no fingerprint and is not checked for leakage."
            return
        entry["splits"] = [describe_split(split) for split in splits_of(dataset)]
        rows = source.rows()
        if rows is None:
            rows = np.arange(len(dataset))
        else:
            entry["splits"].append(f"its side of validation_split: {len(rows)} of {len(dataset)}")
        entry["size"] = len(rows)
        if self._limit and len(rows) > self._limit:
            rows = rows[np.linspace(0, len(rows) - 1, self._limit).astype(np.int64)]
        tables = [path for member in family(dataset) for path in table_files(member)]
        entry["files"] = {shown(path): digest for path, digest in self._hashes.of(tables).items()}
        digests: dict[str, Any] = {}
        folders: dict[str, list[str] | None] = {}
        forms: dict[str, list[Any]] = defaultdict(list)
        singles: dict[str, list[Any]] = defaultdict(list)
        sketches: dict[str, list[np.ndarray]] = defaultdict(list)
        names: dict[str, list[str]] = defaultdict(list)
        read, identities = [], []
        for indices, batch in _batches(dataset, rows):
            entry["compared"] = entry["compared"] or sorted(self._inputs & batch.keys() or batch)
            hashed = {}
            for key, values in sorted(batch.items()):
                if key not in folders:
                    folders[key], digests[key] = self._folders_of(key, values, scan), hashlib.sha256()
                hashed[key], files = self._hash(key, values, folders[key], scan, indices)
                if key in entry["compared"] and self._compares:
                    sketches[key].append(self._sketch(key, values, files, scan))
                    if not folders[key] and len(names[key]) < 1000:
                        names[key] += [name for value in values[:1000] for name in _names(value)]
                digests[key].update(b"".join(hashed[key]))
                forms[key].append(summarize(values[:1] if isinstance(values, np.ndarray) else values))
                if (key in self._groups or not folders[key]) and (plain := _singles(values)) is not None:
                    singles[key] += plain
            identities.append(_identities(hashed, entry["compared"], len(indices)))
            read.append(indices)
        if not read:
            entry["note"] = "None of its samples could be read."
            return
        scan.rows, scan.identities = np.concatenate(read), np.concatenate(identities)
        scan.singles = {key: values for key, values in singles.items() if len(values) == len(scan.rows)}
        for key, parts in sketches.items():
            if any(part.size for part in parts) and sum(map(len, parts)) == len(scan.rows):
                scan.sketches[key] = np.concatenate(
                    [part if part.size else np.tile(BLANK, (len(part), 1)) for part in parts]
                )
            if _may_name_files(names[key]) or (len(sketches) == 1 and _are_ids(scan.singles.get(key))):
                scan.doubts[key] = (
                    f"{key!r} may name files or records, which were not found, so only its values were compared"
                )
        by_key = {key: digest.hexdigest() for key, digest in sorted(digests.items())}
        entry["fingerprint"] = hashlib.sha256(json.dumps(by_key).encode()).hexdigest()
        entry["read"], entry["groups"] = len(scan.rows), sorted(self._groups & scan.singles.keys())
        labels = {repr(label): name for name, label in class_labels_of(dataset).items()}
        for key, digest in by_key.items():
            named = labels if holds_labels(dataset, key) else {}
            classes = None if key in self._groups else _class_counts(scan.singles.get(key), named)
            entry["keys"][key] = {
                **_form(forms[key]),
                "paths": bool(folders[key]),
                "sha256": digest,
                "classes": classes,
            }
        if entry["read"] < entry["size"]:
            why = "as max_samples asks" if entry["read"] == len(rows) else "as others raised or were filtered out"
            entry["note"] = f"Only {entry['read']:,} of {entry['size']:,} samples were read, {why}."
        entry["note"] = " ".join(filter(None, [entry["note"], scan.missing_text()])) or None

    def identify_as(self, scan: Scan, types: Mapping[str, np.dtype]) -> None:
        """Read a data set again for `identities`, with these keys in these types and without axes of size 1."""
        folders: dict[str, list[str] | None] = {}
        identities, order = scan.identities.copy(), np.argsort(scan.rows)
        for indices, batch in _batches(scan.dataset, scan.rows):
            hashed = {}
            for key in batch.keys() & scan.entry["compared"]:
                if key not in folders:
                    folders[key] = self._folders_of(key, batch[key], scan)
                values = [np.squeeze(one).astype(types[key]) for one in batch[key]] if key in types else batch[key]
                hashed[key] = self._hash(key, values, folders[key], scan, indices)[0]
            places = order[np.searchsorted(scan.rows, indices, sorter=order)]
            identities[places] = _identities(hashed, scan.entry["compared"], len(indices))
        scan.identities = identities

    def _folders_of(self, key: str, values: Any, scan: Scan) -> list[str] | None:
        """Where the files of a key lie, if its values are paths: an op opens them, or most of the first are found."""
        names = [name for value in values[:20] for name in _names(value)]
        folders = [*self._folders.get(key, ()), "", *(getattr(one, "parent_path", "") for one in family(scan.dataset))]
        # A URI in the data is only text, unless it is one of the data set's own files: no host is asked about it.
        candidates = (name for name in names if not is_uri(name) or name.startswith(tuple(filter(is_uri, folders))))
        if names and (
            key in self._folders or 2 * sum(bool(self._find(key, n, folders)) for n in candidates) > len(names)
        ):
            return folders
        return None

    def _find(self, key: str, name: str, folders: list[str]) -> dict[str, list[str]]:
        """The file or folder that `name` means, with its files. A label may be a folder's name too, but is no path."""
        if path := locate(name, folders):
            return {path: [path]}
        if key in self._inputs and re.search(r"\w", name):
            for place in (joined(folder, os.path.expanduser(name)) for folder in folders):
                if place.is_dir() if is_uri(place) else os.path.isdir(as_text(place)):
                    place = place.absolute()
                    files = [as_text(place / file) for file in files_under(place) if not is_hidden(file)]
                    return {as_text(place): files} if files else {}
        return {}

    def _hash(
        self, key: str, values: Any, folders: list[str] | None, scan: Scan, indices: np.ndarray
    ) -> tuple[list[bytes], list[dict[str, str]] | None]:
        """A digest for each value and, for paths, the hashes of its files.

        A path counts by its file's content, and a folder by that of its files, so a renamed copy is the same.
        """
        if not folders:
            return digest_each(values), None
        places = [[self._find(key, name, folders) for name in _names(value)] for value in values]
        found = self._hashes.of(path for some in places for place in some for paths in place.values() for path in paths)
        scan.entry["files"] |= {shown(path): digest for path, digest in found.items() if digest}
        digests, files = [], []
        for index, value, some in zip(indices.tolist(), values, places, strict=True):
            contents, held = list[str](), dict[str, str]()
            for name, place in zip(_names(value), some, strict=True):
                ((root, paths),) = place.items() or [("", [])]
                readable = {path: digest for path in paths if (digest := found[path])}
                if not paths or len(readable) < len(paths):
                    scan.missing.setdefault(shown(name), index)
                    scan.doubts[key] = f"{key!r} names files that were not found"
                    continue
                if paths != [root]:
                    scan.entry.setdefault("folders", {})[shown(root)] = len(paths)
                contents, held = [*contents, *sorted(readable.values())], held | readable
            is_whole = some and not any(shown(name) in scan.missing for name in _names(value))
            digests.append(digest_of(contents if is_whole else value))
            files.append(held)
        return digests, files

    def _sketch(self, key: str, values: Any, files: list[dict[str, str]] | None, scan: Scan) -> np.ndarray:
        """A row for each value, and no columns if none is an image. One of several images goes by their mean."""
        if files is None:
            is_small = isinstance(values, np.ndarray) and values.ndim < 3 and not values.dtype.hasobject
            rows = [] if is_small else [sketch(value) for value in values]
        else:
            found = self._hashes.sketches({path: one[path] for one in files for path in one if is_image_file(path)})
            if broken := next((path for path, one in found.items() if one is None), None):
                scan.doubts.setdefault(key, f"{key!r} names images that cannot be decoded, such as {shown(broken)}")
            rows = [mean_sketch([found.get(path) for path in one]) for one in files]
        return np.stack(rows) if any(row is not BLANK for row in rows) else np.zeros((len(values), 0), BLANK.dtype)


def _identities(hashed: Mapping[str, list[bytes]], keys: Sequence[str], count: int) -> np.ndarray:
    columns = [hashed.get(key, [_NOTHING] * count) for key in keys]
    return np.array([sha(b"".join(row))[:16] for row in zip(*columns, strict=True)], "S16")


def _may_name_files(texts: Sequence[str]) -> bool:
    """Whether most of these look like paths, or are single words that hardly repeat, as ids are."""
    paths = sum(len(text) < 300 and bool(_PATH.fullmatch(text)) for text in texts)
    return 2 * max(paths, len({text for text in texts if len(text.split()) == 1})) > len(texts)


def _are_ids(values: list[Any] | None) -> bool:
    return bool(values and all(type(value) is int for value in values) and len(set(values)) == len(values))


def _batches(dataset: Any, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Mapping[str, Any]]]:
    """The indices and the columns of the samples at `rows`, a few at a time. Those that raise are left out."""
    start, count = 0, 20
    while start < len(rows):
        indices, start = rows[start : start + count], start + count
        batch = take_columns(dataset, indices)
        if batch is None:
            samples = {}
            with seeding() as reseed:
                for index in indices.tolist():
                    reseed(index)
                    try:
                        samples[index] = to_sample(dataset[index])
                    except Exception:  # The loader names such a sample, or skips it.
                        continue
            keys = dict.fromkeys(key for sample in samples.values() for key in sample)
            batch = {str(key): [sample.get(key) for sample in samples.values()] for key in keys}
            indices = np.array(list(samples), np.int64)
        if batch:
            size = sum(getattr(values[0], "nbytes", 0) for values in batch.values())
            count = min(max(_BYTES_AT_ONCE // (size + 1), 1), 4096)
            yield indices, batch


def _names(value: Any) -> list[str]:
    """The texts in a value that could be a path, or a list of paths."""
    if isinstance(value, list | tuple):
        return [name for item in value for name in _names(item)]
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        return _names(value.tolist())
    return [os.fsdecode(value)] if isinstance(value, str | os.PathLike) and value else []


def _singles(values: Any) -> list[Any] | None:
    """The values as plain data, if each is one number, a short text or None."""
    if isinstance(values, np.ndarray):
        return values.reshape(-1).tolist() if values.size == len(values) else None
    plain = [one.item() if isinstance(one, np.ndarray | np.generic) and one.size == 1 else one for one in values]
    short = (len(one) <= 200 if isinstance(one, str | bytes) else isinstance(one, int | float | None) for one in plain)
    return plain if all(short) else None


def _class_counts(values: list[Any] | None, names: Mapping[str, str]) -> dict[str, int] | None:
    counts = values and summarize(to_column(values).take(np.arange(len(values)))).class_counts
    if not counts or 2 * len(counts) > max(sum(counts.values()), 20):
        return None
    labels = [f"{label} ({names[repr(label)]})" if repr(label) in names else str(label) for label in counts]
    return dict(zip(map(mask_source, labels), counts.values(), strict=True))


def _form(summaries: Sequence[Any]) -> dict[str, Any]:
    """The shape and dtype that several parts of a column have in common."""
    shapes, shape = {summary.shape for summary in summaries}, None
    if None not in shapes and len(set(map(len, shapes))) == 1:
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    return {"shape": shape, "dtype": " or ".join(sorted({n for one in summaries for n in one.dtype.split(" or ")}))}
