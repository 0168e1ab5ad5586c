"""The Pipeline: data sets and NumpyOps in, batches out."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from fe._core.errors import DataError, GraphError, check_choice, check_count, did_you_mean, warn
from fe._core.keys import Keys, parse_keys, to_list
from fe._core.modes import MODES, Phase
from fe._core.nest import map_leaves
from fe._core.part import check_part
from fe._data.entry import all_sources, named_sources, split_side, to_sources
from fe._data.job import Transform
from fe._data.loader import Loader
from fe._data.runtime import PipelineRuntime
from fe._data.timing import benchmark
from fe._plan.node import walk
from fe.backend._dispatch import get_framework
from fe.dataset._adapt import check_compatible
from fe.dataset._composed import BatchDataset, Grouped
from fe.dataset._reading import check_column_order
from fe.dataset._samples import to_sample
from fe.op.numpyop._block import SampleBlock
from fe.op.numpyop._run import OpContext
from fe.op.numpyop.numpyop import FilteredData, NumpyOp
from fe.schedule.schedule import OneOrMany, Scheduler, all_values

_DATA_MODES = ("train", "eval", "test")


class Pipeline:
    """Loads samples, runs NumpyOps on them, and batches them.

    A sample depends only on the seed, the mode, the ds_id, the epoch and its position in the epoch, so the batches are
    the same with any number of workers.

    Args:
        train_data: A data set: anything with `__len__` and `__getitem__`, a table, a dict of columns, a torch
            DataLoader, a `tf.data.Dataset`, another iterable or a `Source`. Also a dict of data sets by ds_id, or a
            scheduler.
        eval_data: Likewise, for evaluation.
        test_data: Likewise, for testing.
        batch_size: A number, a dict by mode, or a scheduler. With None, each item is handed on as it is.
        ops: NumpyOps, or schedulers of them.
        num_process: The number of worker processes. 0 loads in this process; None measures whether workers pay.
        validation_split: The share of `train_data` to hold out as `eval_data`: a random choice, which is the same in
            every process unless `enable_deterministic` is given another seed.
        shuffle: Whether to shuffle the training data. Other data is never shuffled.
        on_error: "raise", or "skip" to leave out a sample on which the data set or an op raises.
        max_skipped: With "skip", the share of an epoch's samples past which it is an error. One is always allowed.
        worker_timeout: The seconds that a worker may spend in one call of an op. None waits for ever.
        whole_batches: Fetch arrays and run built-in ops for a whole batch at once. False gives the same, more slowly.
        balance: A key of the training data, such as "label", whose classes are to come equally often. An epoch keeps
            its length, so the samples of a small class repeat, and those of a large one take turns over the epochs.

    Attributes:
        runtime: The engine's side of this Pipeline. It may change in any release.
    """

    def __init__(
        self,
        train_data: Any = None,
        eval_data: Any = None,
        test_data: Any = None,
        batch_size: int | Mapping[str, Any] | Scheduler[Any] | None = None,
        ops: OneOrMany[NumpyOp] = None,
        num_process: int | None = None,
        *,
        validation_split: float | None = None,
        shuffle: bool = True,
        on_error: str = "raise",
        max_skipped: float = 0.1,
        worker_timeout: float | None = 300.0,
        whole_batches: bool = True,
        balance: str | None = None,
    ) -> None:
        self.batch_size = batch_size
        self.ops = to_list(ops)
        self.num_process = None if num_process is None else check_count("num_process", num_process, 0)
        for op in all_values(self.ops):
            check_part(op, NumpyOp, "Pipeline(ops=...)")
        _check_batch_size(batch_size)
        if not isinstance(max_skipped, int | float | np.number) or not 0 <= max_skipped <= 1:
            raise ValueError(f"max_skipped is a share of the samples, from 0 to 1, but got {max_skipped!r}.")
        if worker_timeout is not None and not (
            isinstance(worker_timeout, int | float | np.number) and worker_timeout > 0
        ):
            raise ValueError(f"worker_timeout is a number of seconds above 0, or None, but got {worker_timeout!r}.")
        check_choice("shuffle", shuffle, (True, False))
        check_choice("whole_batches", whole_batches, (True, False))
        skippable = max_skipped if check_choice("on_error", on_error, ("raise", "skip")) == "skip" else None
        self._given = dict(zip(_DATA_MODES, (train_data, eval_data, test_data), strict=True))
        self._data = {mode: to_sources(data, f"{mode}_data") for mode, data in self._given.items()}
        if validation_split is not None:
            self._hold_out(validation_split)
        self._check_data()
        self._check_streams()
        if balance is not None:
            self._check_balance(balance)
        self.runtime = PipelineRuntime(self, self._data, shuffle, skippable, whole_batches, worker_timeout, balance)

    def __call__(
        self,
        mode: str,
        epoch: int = 1,
        ds_id: str = "",
        shuffle: bool | None = None,
        steps_per_epoch: int | None = None,
        output_keys: Keys = None,
    ) -> Loader:
        """The batches of one epoch: `with pipeline("train") as loader: for batch in loader: ...`.

        Args:
            mode: "train", "eval" or "test".
            epoch: The epoch, from 1.
            ds_id: Which data set, if the mode has several.
            shuffle: By default, only training data is shuffled.
            steps_per_epoch: The number of batches. All are full; the data is gone through again if need be.
            output_keys: The keys to load. By default, all.
        """
        phase = self._phase(mode, epoch, ds_id)
        keys = parse_keys(output_keys, "output_keys") or None
        if keys and (missing := set(keys) - (found := self.runtime.keys(phase))):
            raise GraphError(
                f"output_keys asks for {min(missing)!r}, but a batch in {phase} has {', '.join(sorted(found))}."
                + did_you_mean(min(missing), found)
            )
        return self._checked_loader(phase, keys=keys, steps=steps_per_epoch, shuffle=shuffle)

    def get_results(
        self, mode: str = "train", epoch: int = 1, ds_id: str = "", num_steps: int = 1, shuffle: bool = False
    ) -> Any:
        """The first batch of an epoch, or, if `num_steps` is above 1, a list of up to that many."""
        count = check_count("num_steps", num_steps)
        with self._checked_loader(self._phase(mode, epoch, ds_id), first=count, shuffle=shuffle) as loader:
            batches = list(loader)
        return batches[0] if count == 1 else batches

    def transform(
        self, data: Mapping[str, Any], mode: str, epoch: int = 1, ds_id: str = "", target_type: str = "np"
    ) -> Any:
        """Run the ops on one sample, which is not changed, and return a batch of one. Random ops draw anew each call.

        Args:
            data: The sample.
            mode: "train", "eval", "test" or "infer".
            epoch: The epoch, from 1.
            ds_id: The data set whose ops to run.
            target_type: "np" for NumPy arrays, or "torch" or "tf" for tensors. Text stays in NumPy arrays.

        Returns:
            The batch, or a `FilteredData` marker if a RemoveIf removed the sample.
        """
        check_choice("target_type", target_type, ("np", "torch", "tf"))
        phase = Phase(check_choice("mode", mode, MODES), check_count("epoch", epoch), ds_id or "")
        sample = to_sample(data)
        stage = Transform(self.runtime.plan_ops(phase, 1), phase, None, warmup=False)
        stage.plan.check(sample, phase, self.ops)
        self.runtime.fitting.settle(stage.plan.nodes)
        run = OpContext(stage.state, phase, None)
        block = stage.transform(SampleBlock.of_one(sample), run)
        batch = stage.finish(block, run) if len(block) else FilteredData(run.dropped[0].replacement)
        if target_type == "np" or isinstance(batch, FilteredData):
            return batch
        to_tensor = get_framework(target_type).to_tensor
        return map_leaves(lambda v: to_tensor(v) if isinstance(v, np.ndarray) and v.dtype.kind in "biufc" else v, batch)

    def benchmark(
        self,
        mode: str = "train",
        epoch: int = 1,
        ds_id: str | None = None,
        num_steps: int = 1000,
        log_interval: int = 100,
        detailed: bool = True,
    ) -> None:
        """Print how fast batches come, and what each op costs.

        Args:
            mode: "train", "eval" or "test".
            epoch: The epoch whose data and ops to use.
            ds_id: The data set. By default, each in turn.
            num_steps: The most batches to load. It stops at the end of the epoch.
            log_interval: The batches between two lines.
            detailed: Also time each op, in this process, on up to `log_interval` batches.
        """
        steps, interval = check_count("num_steps", num_steps), check_count("log_interval", log_interval)
        for name in [ds_id] if ds_id is not None else self.get_ds_ids(epoch, mode) or [""]:
            phase = self._phase(mode, epoch, name)
            benchmark(functools.partial(self._checked_loader, phase), phase, steps, interval, detailed)

    def get_modes(self, epoch: int | None = None) -> set[str]:
        """The modes that have data in `epoch`, or in any epoch."""
        if epoch is None:
            return {mode for mode in _DATA_MODES if all_sources(self._data[mode])}
        return {mode for mode in _DATA_MODES if self.runtime.sources(mode, epoch)}

    def get_ds_ids(self, epoch: int, mode: str) -> list[str]:
        """The names of the data sets of `mode` in `epoch`. An unnamed one is called ""."""
        return list(self.runtime.sources(check_choice("mode", mode, MODES), epoch))

    def get_epochs_with_data(self, total_epochs: int, mode: str) -> set[int]:
        """The epochs, up to `total_epochs`, in which `mode` has data."""
        return {epoch for epoch in range(1, total_epochs + 1) if self.get_ds_ids(epoch, mode)}

    def get_scheduled_items(self, mode: str) -> list[Any]:
        """Everything that may vary by epoch in `mode`: the ops, the batch size and the data sets."""
        data = self._given.get(check_choice("mode", mode, MODES))
        named = isinstance(self._data.get(mode), dict)
        size = self.batch_size.get(mode) if isinstance(self.batch_size, Mapping) else self.batch_size
        items = [*self.ops, size, *(data.values() if named and data else [data])]
        return [item for item in items if item is not None]

    def state_dict(self) -> dict[str, Any]:
        """The seeds, the skipped samples, and the state of the ops and the data sets."""
        return {
            **self.runtime.state_dict(),
            "split_seed": next((source.split_seed for source in all_sources(self._data)), 0),
            "skipped": [dict(record) for record in self.runtime.skipped],
            "ops": [op.state_dict() for op in walk(self.ops)],
            "data": [source.state_dict() for source in all_sources(self._data)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned. The saved seed holds from then on."""
        parts: dict[str, list[Any]] = {"ops": walk(self.ops), "data": all_sources(self._data)}
        for name, what in (("ops", "ops"), ("data", "data sets")):
            if len(parts[name]) != len(state[name]):
                raise ValueError(f"The Pipeline had {len(state[name])} {what} when saved, but has {len(parts[name])}.")
        for source, saved in zip(parts["data"], state["data"], strict=True):
            source.load_state_dict(saved)
        self.runtime.load_state_dict(state)
        for source in parts["data"]:  # In format 1, the one seed decided the split too.
            source.saved_split_seed = int(state.get("split_seed", state["seed"]))
        for op, saved in zip(parts["ops"], state["ops"], strict=True):
            op.load_state_dict(saved)
        self.runtime.skipped[:] = [dict(record) for record in state["skipped"]]

    def _phase(self, mode: str, epoch: int, ds_id: str | None) -> Phase:
        """A phase that has data. A mode's only data set need not be named."""
        names = self.get_ds_ids(check_count("epoch", epoch), mode)
        if not names:
            hint = "Use transform() on a sample" if mode == "infer" else f"Pass {mode}_data for that epoch"
            raise ValueError(f"The Pipeline has no data in {Phase(mode, epoch)}. {hint}.")
        return Phase(mode, epoch, names[0] if not ds_id and len(names) == 1 else check_choice("ds_id", ds_id, names))

    def _checked_loader(self, phase: Phase, **options: Any) -> Loader:
        self.runtime.fitting.settle(self.runtime.plan(phase).nodes, recheck=True)
        loader = self.runtime.loader(phase, **options)
        loader.check_keys()
        return loader

    def _hold_out(self, share: float) -> None:
        if not isinstance(share, int | float | np.number) or not 0 < share < 1:
            raise ValueError(f"validation_split is a share between 0 and 1, such as 0.2, but got {share!r}.")
        if self._data["train"] is None or self._data["eval"] is not None:
            raise ValueError("validation_split makes eval_data out of train_data. Pass train_data, and no eval_data.")
        train = self._data["train"]
        self._given["eval"] = self._given["train"]
        self._data["train"], self._data["eval"] = (split_side(train, share, held_out) for held_out in (False, True))

    def _check_data(self) -> None:
        by_name = {mode: named_sources(self._data[mode]) for mode in _DATA_MODES}
        for mode, first in (("eval", "train"), ("test", "train"), ("test", "eval")):
            for name, other in by_name[mode]:
                namesakes = [source for found, source in by_name[first] if found == name]
                only = [source for _, source in by_name[first]]
                if namesakes or len(only) == 1:
                    check_compatible((namesakes or only)[0].dataset, other.dataset, f"{mode}_data")
        sources = all_sources(self._data)
        check_column_order(source.dataset for source in sources)
        if self.batch_size is not None and sources and all(source.in_batches for source in sources):
            message = f"A {type(sources[0].dataset).__name__} forms its own batches, so batch_size has no effect."
            if not any(isinstance(source.dataset, BatchDataset) for source in sources):
                raise DataError(f"{message} Leave it out, and set the batch size there.")
            warn(f"{message} Leave it out.")

    def _check_streams(self) -> None:
        trained = {id(item): entry for entry in all_sources(self._data["train"]) for item in entry.iterated}
        for entry in all_sources(self._data["eval"]):
            for other in (trained[id(item)] for item in entry.iterated if id(item) in trained):
                if any(stream.is_recorded for stream in entry.streams):
                    raise DataError(
                        f"{other.name} and {entry.name} read one generator, so an evaluation would take samples away "
                        "from the training, and score others each time. Give each a generator of its own."
                    )
                for stream in (*entry.streams, *other.streams):  # One state cannot tell of two places.
                    stream.has_state = False

    def _check_balance(self, key: str) -> None:
        if not isinstance(key, str) or not key:
            raise TypeError(f"balance takes the name of a key, such as 'label', but got {key!r}.")
        if not (entries := all_sources(self._data["train"])):
            raise ValueError("balance draws from the training data. Pass train_data, or leave it out.")
        for entry in entries:
            if entry.sequential or isinstance(entry.dataset, Grouped):
                raise TypeError(
                    f"balance picks samples by index, which a {type(entry.dataset).__name__} does not allow. Pass a "
                    "data set of samples, or set the shares with a BatchDataset of one data set for each class."
                )


def _check_batch_size(size: Any) -> None:
    if isinstance(size, Scheduler):
        for value in size.get_all_values():
            _check_batch_size(value)
    elif isinstance(size, Mapping):
        for mode, value in size.items():
            check_choice("A key of batch_size", mode, MODES)
            _check_batch_size(value)
    elif size is not None:
        check_count("batch_size", size)
