"""Data sets that are made of other data sets."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fe._core.errors import DataError, check_choice, check_count, warn
from fe._core.keys import Keys, parse_keys, to_list
from fe._core.modes import MODES
from fe._core.seeds import derive, fresh_seed
from fe._plan.node import walk
from fe.dataset._adapt import as_dataset
from fe.dataset._order import Permutation, Picks, subkey
from fe.dataset._samples import is_indexed, keys_of, to_sample
from fe.dataset._split import default_seed
from fe.dataset._stream import GeneratorDataset, Stream
from fe.dataset.combined_dataset import CombinedDataset
from fe.dataset.dataset import FEDataset
from fe.op.numpyop._block import own
from fe.op.numpyop._run import forward_numpyop
from fe.op.numpyop.numpyop import FilteredData, NumpyOp, RemoveIf


class Layout(NamedTuple):
    """One run through a data set that decides its own batches: their number, and the samples of each."""

    size: int
    group: Callable[[int], Picks]


class Composed(FEDataset):
    """Holds other data sets."""

    datasets: list[Any]

    def _hold(self, datasets: Sequence[Any], refused: tuple[type, ...] = ()) -> None:
        self.datasets = [as_dataset(dataset) for dataset in datasets]
        name = type(self).__name__
        if not self.datasets:
            raise ValueError(f"{name} needs at least one data set.")
        for dataset in self.datasets:
            streams = GeneratorDataset in refused and stream_of(dataset)
            if not is_indexed(dataset) or isinstance(dataset, (Mapping, *refused)) or streams:
                raise TypeError(f"{name} takes data sets that give a sample by index, not a {type(dataset).__name__}.")
            if not len(dataset):
                raise DataError(f"{name} was given an empty {type(dataset).__name__}.")

    def state_dict(self) -> dict[str, Any]:
        """The state of the data sets inside."""
        inner = [dataset.state_dict() if isinstance(dataset, FEDataset) else {} for dataset in self.datasets]
        return {"datasets": inner, "own": super().state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""
        for dataset, saved in zip(self.datasets, state["datasets"], strict=True):
            if isinstance(dataset, FEDataset):
                dataset.load_state_dict(saved)
        super().load_state_dict(state["own"])

    def __fe_keys__(self) -> list[str]:
        return list(dict.fromkeys(key for dataset in self.datasets for key in keys_of(dataset)))


class Grouped(Composed):
    """A data set whose items are batches. A Pipeline shuffles it by its own seed."""

    _shuffle: int | None = None

    def __len__(self) -> int:
        return self._own_layout().size

    def __getitem__(self, index: Any) -> list[dict[str, Any]]:
        """The samples of one batch. Those of a GeneratorDataset are only looked at: a Pipeline uses them up."""
        group = self._own_layout().group(self._position(index))
        lists = [[_look_at(dataset, row) for row in rows.tolist()] for dataset, rows in group.picks]
        if group.paired:
            return [{key: half[key] for half in halves for key in half} for halves in zip(*lists, strict=True)]
        return [sample for samples in lists for sample in samples]

    def fe_reset_ds(self, shuffle: bool = True, *, seed: int | None = None) -> None:
        """Choose again which samples `dataset[i]` gives: at random, or else in order."""
        self._shuffle = (fresh_seed() if seed is None else seed) if shuffle else None

    def split(
        self, *fractions: Any, seed: int | None = None, stratify: str | None = None, group: str | None = None
    ) -> Any:
        """Split every data set inside by the same fractions. A `group` stays whole across them."""
        if not all(isinstance(fraction, float) for fraction in fractions):
            raise TypeError(f"A {type(self).__name__} is split by fractions such as 0.1, but got {fractions}.")
        for dataset in self.datasets:
            if not isinstance(dataset, FEDataset):
                raise TypeError(f"Only an FEDataset can be split, and this holds a {type(dataset).__name__}.")
        options: dict[str, Any] = {
            "seed": default_seed() if seed is None else seed,
            "stratify": stratify,
            "group": group,
        }
        from fe.dataset._folds import split_jointly  # It imports this class.

        if group is not None and (joint := split_jointly(self, fractions, options["seed"], stratify, group)):
            return joint[0] if len(joint) == 1 else joint
        for trial in (True, False):  # A split that fails for one data set leaves them all whole.
            distinct = {id(dataset): _twin(dataset) if trial else dataset for dataset in self.datasets}
            parts = {name: to_list(dataset.split(*fractions, **options)) for name, dataset in distinct.items()}
        children = [copy.copy(self) for _ in fractions]
        for number, child in enumerate(children):
            child.datasets = [parts[id(dataset)][number] for dataset in self.datasets]
        return children[0] if len(children) == 1 else children

    def _own_layout(self) -> Layout:
        return self._layout(self._shuffle, ())

    def _layout(self, key: int | None, batch_sizes: Sequence[int | None]) -> Layout:
        """The batches under the shuffle `key`, given the batch size for each part."""
        raise NotImplementedError

    def __fe_single_pass__(self, key: int | None, batch_sizes: Sequence[int | None], whole: Sequence[bool]) -> Layout:
        """Like `_layout`, with each sample exactly once. `whole` says which parts leave out a short last batch."""
        raise NotImplementedError


def _look_at(dataset: Any, row: int) -> dict[str, Any]:
    if not (stream := stream_of(dataset)):
        return to_sample(dataset[row])
    return own(stream.take(stream.consumed + row, 1)[0])


def _twin(dataset: Any) -> Any:
    twin = copy.copy(dataset)
    if isinstance(twin, Composed):
        twin.datasets = [_twin(inner) for inner in twin.datasets]
    return twin


class BatchDataset(Grouped):
    """Makes every batch from set shares of several data sets, whatever the Pipeline's batch size.

    Data sets with the same keys each give some of a batch's samples, as for balancing classes. Data sets with no key
    in common give the keys of the same samples, paired at random. An epoch lasts until the slowest has been gone
    through once; the others repeat. In eval and test mode each sample comes once: the data sets that are left fill the
    later batches. A shorter data set that is paired with a longer one repeats in eval mode, and is refused in a test.

    Args:
        datasets: The data sets.
        num_samples: The samples per batch from each, as one number or a list. With `probability`, the batch size.
        probability: For each data set, the chance that a sample comes from it.
    """

    def __init__(
        self, datasets: Any, num_samples: int | Iterable[int], probability: Iterable[float] | None = None
    ) -> None:
        self._hold(datasets if isinstance(datasets, list | tuple) else [datasets], (Grouped,))
        count = len(self.datasets)
        self.num_samples = [check_count("num_samples", number) for number in to_list(num_samples)]
        self.probability = None if probability is None else [float(chance) for chance in probability]
        if self.probability is None:
            self.num_samples *= count if len(self.num_samples) == 1 else 1
            if len(self.num_samples) != count:
                raise ValueError(f"num_samples has {len(self.num_samples)} entries for {count} data sets.")
        elif len(self.num_samples) != 1:
            raise ValueError("With probability, num_samples is one number: the batch size.")
        elif len(self.probability) != count or min(self.probability) <= 0 or not abs(sum(self.probability) - 1) < 1e-3:
            raise ValueError(f"probability needs {count} values above 0 that add up to 1, but got {self.probability}.")
        keys = [set(keys_of(dataset)) for dataset in self.datasets]
        self._paired = any(found != keys[0] for found in keys)
        if self._paired and sum(map(len, keys)) != len(set().union(*keys)):
            raise DataError(f"The data sets must have all keys or none in common, but have {list(map(sorted, keys))}.")
        if self._paired and (self.probability or len(set(self.num_samples)) > 1):
            raise ValueError("Data sets with different keys are paired, so they take one num_samples, no probability.")

    def fe_batch_indices(self, batch_idx: int) -> list[list[int]]:
        """For each data set, the indices of its samples in `self[batch_idx]`."""
        return [rows.tolist() for _, rows in self._own_layout().group(self._position(batch_idx)).picks]

    def _layout(self, key: int | None, batch_sizes: Sequence[int | None]) -> Layout:
        orders = [Permutation(len(dataset), subkey(key, number)) for number, dataset in enumerate(self.datasets)]
        chances = None if self.probability is None else np.array(self.probability) / sum(self.probability)
        shares = np.array(self.num_samples) if chances is None else chances * self.num_samples[0]
        size = max(math.ceil(len(dataset) / share - 1e-9) for dataset, share in zip(self.datasets, shares, strict=True))
        edges: list[np.ndarray] = []

        def group(number: int) -> Picks:
            if chances is not None and not edges:
                counts = np.random.default_rng(derive(key or 0, "shares")).multinomial(
                    self.num_samples[0], chances, size
                )
                edges.append(np.cumsum([np.zeros_like(counts[0]), *counts], axis=0))
            starts, stops = edges[0][number : number + 2] if edges else (shares * number, shares * (number + 1))
            spans = zip(self.datasets, orders, starts.tolist(), stops.tolist(), strict=True)
            return Picks([(dataset, order.take(start, stop)) for dataset, order, start, stop in spans], self._paired)

        return Layout(size, group)

    def __fe_single_pass__(self, key: int | None, batch_sizes: Sequence[int | None], whole: Sequence[bool]) -> Layout:
        orders = [Permutation(len(dataset), subkey(key, number)) for number, dataset in enumerate(self.datasets)]
        lengths = list(map(len, self.datasets))
        size = self.num_samples[0] if self._paired else sum(self.num_samples)
        total = max(lengths) if self._paired else sum(lengths)
        cuts = np.minimum(np.arange(_count_batches(total, size, whole[0]) + 1) * size, total)
        if self._paired:
            edges = np.stack([cuts] * len(lengths), axis=1)
        else:
            shares = [chance * size for chance in self.probability] if self.probability else self.num_samples
            turns = [np.arange(length) // share for length, share in zip(lengths, shares, strict=True)]
            owners = np.repeat(np.arange(len(lengths)), lengths)[np.argsort(np.concatenate(turns), kind="stable")]
            edges = np.stack([np.searchsorted(np.flatnonzero(owners == n), cuts) for n in range(len(lengths))], axis=1)

        def group(number: int) -> Picks:
            spans = zip(self.datasets, orders, *edges[number : number + 2].tolist(), strict=True)
            return Picks([(dataset, order.take(start, stop)) for dataset, order, start, stop in spans], self._paired)

        return Layout(len(cuts) - 1, group)


class InterleaveDataset(Grouped):
    """Takes each batch from one of several data sets, in turn.

    An epoch holds as many whole rounds of the pattern as fit without repeating a sample, and at least one. In eval
    and test mode each sample comes once: a data set that has run out misses its turns.

    Args:
        datasets: A list, or a dict by name. In the Pipeline's ops, `Batch` included, the names act as ds_ids.
        pattern: Whose turn each batch is, by position or name, such as `[0, 0, 1]`. By default each has one.
    """

    def __init__(self, datasets: Sequence[Any] | Mapping[str, Any], pattern: Sequence[int | str] | None = None) -> None:
        self.__fe_names__ = parse_keys(list(datasets), "The names of datasets") if isinstance(datasets, Mapping) else []
        self._hold(list(datasets.values() if isinstance(datasets, Mapping) else datasets), (InterleaveDataset,))
        choices: list[Any] = self.__fe_names__ or list(range(len(self.datasets)))
        self.pattern = choices if pattern is None else [check_choice("pattern", turn, choices) for turn in pattern]
        if unused := [choice for choice in choices if choice not in self.pattern]:
            raise ValueError(f"pattern never uses the data sets {unused}. Add them to it, or leave them out.")
        self._turns = [choices.index(turn) for turn in self.pattern]
        self._batch_sizes: list[int] = []

    def set_batch_sizes(self, batch_sizes: int | Sequence[int]) -> None:
        """Set the batch size of all data sets, or of each, for `dataset[i]` and for a Pipeline that has none."""
        sizes = [check_count("batch_sizes", size) for size in to_list(batch_sizes)]
        if len(sizes) not in (1, len(self.datasets)):
            raise ValueError(f"batch_sizes has {len(sizes)} entries for {len(self.datasets)} data sets.")
        self._batch_sizes = sizes * (len(self.datasets) // len(sizes))

    def _layout(self, key: int | None, batch_sizes: Sequence[int | None]) -> Layout:
        parts = []
        for number, dataset in enumerate(self.datasets):
            if isinstance(dataset, Grouped):
                parts.append(dataset._layout(subkey(key, number), ()))
                continue
            parts.append(_plain_layout(dataset, self._size_of(number, batch_sizes), subkey(key, number)))
        turns = self._turns
        rounds = max(1, min(part.size // turns.count(number) for number, part in enumerate(parts)))

        def group(number: int) -> Picks:
            done, place = divmod(number, len(turns))
            turn = turns[place]
            inner = done * turns.count(turn) + turns[:place].count(turn)
            return parts[turn].group(inner % parts[turn].size)._replace(part=turn)

        return Layout(rounds * len(turns), group)

    def __fe_single_pass__(self, key: int | None, batch_sizes: Sequence[int | None], whole: Sequence[bool]) -> Layout:
        parts = [
            dataset.__fe_single_pass__(subkey(key, number), (), [whole[number]])
            if isinstance(dataset, Grouped)
            else _plain_pass(dataset, self._size_of(number, batch_sizes), subkey(key, number), whole[number])
            for number, dataset in enumerate(self.datasets)
        ]
        left = [iter(range(part.size)) for part in parts]
        rounds = max(math.ceil(part.size / self._turns.count(number)) for number, part in enumerate(parts))
        steps = [(turn, inner) for turn in self._turns * rounds if (inner := next(left[turn], None)) is not None]

        def group(number: int) -> Picks:
            turn, inner = steps[number]
            return parts[turn].group(inner)._replace(part=turn)

        return Layout(len(steps), group)

    def _size_of(self, number: int, batch_sizes: Sequence[int | None]) -> int:
        return (batch_sizes and batch_sizes[number]) or (self._batch_sizes and self._batch_sizes[number]) or 1


def _count_batches(total: int, size: int, whole: bool) -> int:
    return total // size if whole else math.ceil(total / size)


def _plain_pass(dataset: Any, size: int, key: int | None, whole: bool) -> Layout:
    order, total = Permutation(len(dataset), key), len(dataset)
    count = _count_batches(total, size, whole)
    return Layout(count, lambda n: Picks([(dataset, order.take(n * size, min(total, (n + 1) * size)))]))


def _plain_layout(dataset: Any, size: int, key: int | None) -> Layout:
    order = Permutation(len(dataset), key)
    return Layout(max(1, len(dataset) // size), lambda n: Picks([(dataset, order.take(n * size, (n + 1) * size))]))


class ExtendDataset(Composed):
    """Gives a data set another length, and so another epoch length.

    A Pipeline draws from all of the data, and repeats no sample until it has used them all. A test repeats none.

    Args:
        dataset: The data set.
        spoof_length: Its length from here on, in samples, or in batches for a data set whose items are batches.
    """

    def __init__(self, dataset: Any, spoof_length: int) -> None:
        self._hold([dataset])
        self.spoof_length = check_count("spoof_length", spoof_length)

    def __len__(self) -> int:
        return self.spoof_length

    def __getitem__(self, index: Any) -> Any:
        return self.datasets[0][self._position(index) % len(self.datasets[0])]

    def split(self, *fractions: Any, **options: Any) -> Any:  # type: ignore[override]
        """Always raises, since repeats of a sample would land on both sides."""
        raise TypeError("An ExtendDataset repeats its samples, so it cannot be split. Split first, then extend.")

    def __fe_describe__(self, index: int) -> str:
        return describe(self.datasets[0], index % len(self.datasets[0]))


class OpDataset(Composed):
    """Applies NumpyOps to each sample as it is read. A sample that a RemoveIf removes reads as its marker.

    Args:
        dataset: The data set.
        ops: The ops. All of them run, whatever their modes.
        mode: What the ops get as `state["mode"]`.
        output_keys: The keys to keep. By default, all.
        deep_remainder: Copy the values that no op wrote, so that writing to them cannot change the data set.
    """

    def __init__(
        self, dataset: Any, ops: Sequence[NumpyOp], mode: str, output_keys: Keys = None, deep_remainder: bool = True
    ) -> None:
        self._hold([dataset], (Grouped, GeneratorDataset))
        self.ops = to_list(ops)
        self.mode = check_choice("mode", mode, MODES)
        self.output_keys = set(parse_keys(output_keys, "output_keys"))
        self.deep_remainder = deep_remainder

    def __len__(self) -> int:
        return len(self.datasets[0])

    def __getitem__(self, index: Any) -> dict[str, Any] | FilteredData:
        item = self.datasets[0][self._position(index)]
        if isinstance(item, FilteredData):
            return item
        sample = to_sample(item)
        state = {"mode": self.mode, "epoch": 1, "ds_id": "", "warmup": False}
        if removed := forward_numpyop(self.ops, sample, state):
            return removed
        kept = {key: value for key, value in sample.items() if not self.output_keys or key in self.output_keys}
        return own(kept) if self.deep_remainder else kept

    @classmethod
    def handle_warning(cls, candidates: Iterable[str]) -> None:
        """Warn that the keys `candidates` are dropped because nothing reads them."""
        if keys := sorted(candidates):
            warn(f"The keys {keys} are dropped, since nothing reads them. To keep one, add it to output_keys.")

    def __fe_keys__(self) -> list[str]:
        keys = dict.fromkeys(keys_of(self.datasets[0]))
        for op in self.ops:
            keys.update(dict.fromkeys(op.outputs))
            for key in (key for inner in walk([op]) for key in inner.__fe_spec__().removes):
                keys.pop(key, None)
        return [key for key in keys if not self.output_keys or key in self.output_keys]

    def __fe_describe__(self, index: int) -> str:
        return describe(self.datasets[0], index)


def describe(dataset: Any, index: int) -> str:
    """The file of a sample of any data set, or an empty string."""
    return dataset.__fe_describe__(index) if isinstance(dataset, FEDataset) else ""


def stream_of(dataset: Any) -> Stream | None:
    """The stream of a GeneratorDataset, extended or not. None for any other data set."""
    if isinstance(dataset, ExtendDataset):
        return stream_of(dataset.datasets[0])
    return dataset._stream if isinstance(dataset, GeneratorDataset) else None


def filters_in(dataset: Any) -> list[RemoveIf]:
    """The ops with which a data set may remove its own samples."""
    if isinstance(dataset, CombinedDataset):
        return [op for inner in dataset._datasets for op in filters_in(inner)]
    if not isinstance(dataset, Composed):
        return []
    ops = walk(dataset.ops) if isinstance(dataset, OpDataset) else []
    found = [op for op in ops if isinstance(op, RemoveIf)]
    return found + [op for inner in dataset.datasets for op in filters_in(inner)]


def leaves_of(dataset: Any) -> list[Any]:
    """The data sets whose samples a BatchDataset or an InterleaveDataset picks. Any other stands for itself."""
    if not isinstance(dataset, Grouped):
        return [dataset]
    return [leaf for inner in dataset.datasets for leaf in leaves_of(inner)]


def part_names_of(dataset: Any) -> list[str]:
    """For an InterleaveDataset, the name of each data set in it, which is empty in a list."""
    if not isinstance(dataset, InterleaveDataset):
        return []
    return dataset.__fe_names__ or [""] * len(dataset.datasets)


def layout_of(
    dataset: Grouped, key: int | None, batch_sizes: Sequence[int | None], whole: Sequence[bool] | None = None
) -> Layout:
    """The batches of `dataset` under the shuffle `key`. With `whole`, they are those of its single pass."""
    return dataset._layout(key, batch_sizes) if whole is None else dataset.__fe_single_pass__(key, batch_sizes, whole)


def check_scored_once(dataset: Any, name: str) -> None:
    """Refuse the test data called `name` if a data set inside it repeats samples."""
    members = dataset._datasets if isinstance(dataset, CombinedDataset) else []
    members = dataset.datasets if isinstance(dataset, Composed) else members
    paired = isinstance(dataset, BatchDataset) and dataset._paired
    for member in members:
        if stream_of(member):
            continue
        if paired and len(member) < max(map(len, members)):
            raise DataError(
                f"{name} pairs data sets of the lengths {list(map(len, members))}, so a test would score samples of "
                "the shorter twice. Give them one length: ExtendDataset shortens one, or repeats it on purpose."
            )
        if not paired and isinstance(member, ExtendDataset) and len(member) > len(member.datasets[0]):
            raise DataError(
                f"{name} holds an ExtendDataset that makes {len(member)} samples of {len(member.datasets[0])}, so a "
                "test would score some twice. Leave out the ExtendDataset."
            )
        check_scored_once(member, name)
