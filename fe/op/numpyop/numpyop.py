"""The base classes of ops on NumPy data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fe._core.errors import check_count
from fe._core.keys import Keys, parse_keys
from fe._core.seeds import SampleRandom
from fe._plan.spec import OpSpec
from fe.op.op import Op, name_outputs, read_inputs

__all__ = ["Batch", "Delete", "LambdaOp", "NumpyOp", "RemoveIf"]


class NumpyOp(Op):
    """An op on one sample's NumPy data. Subclass it and define `forward`.

    In a Pipeline, `random` and `np.random` are seeded for each sample, so draws from them are repeatable.
    """

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        """Transform one sample's inputs into its outputs. `state` has `mode`, `epoch`, `ds_id` and `warmup`."""
        return data

    def forward_batch(self, data: Any, state: Mapping[str, Any]) -> Any:
        """Transform a whole batch, after a `Batch` op or in a Network's `pops`. By default, one sample at a time."""
        columns = data if self.in_list or len(self.inputs) > 1 else [data]
        results = []
        for row in zip(*columns, strict=True) if self.inputs else [()]:
            given = read_inputs(self, dict(zip(self.inputs, row, strict=True)))
            results.append(name_outputs(self, given, self.forward(given, state)))
        outputs = [np.stack([result[key] for result in results]) for key in self.outputs]
        return outputs if self.out_list or len(outputs) != 1 else outputs[0]


class BatchedOp(NumpyOp):
    """A built-in op that is written for a stacked batch. One sample is a batch of one, so both give equal values."""

    _per_sample = False
    """Its results may differ in shape between samples, so `_apply` must get batches of one."""

    def __init__(self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.in_list = self.out_list = True

    def _apply(self, columns: Sequence[np.ndarray], rng: SampleRandom) -> list[np.ndarray]:
        """One stacked array per output from one per input. It must not write to `columns`, and may return views."""
        raise NotImplementedError

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        columns = [np.asarray(value)[None] for value in data]
        return [column[0] for column in self._apply(columns, SampleRandom.of(state, 1))]

    def forward_batch(self, data: Any, state: Mapping[str, Any]) -> Any:
        if not runs_on_batches(self):
            return super().forward_batch(data, state)
        columns = [np.asarray(value) for value in data]
        return self._apply(columns, SampleRandom.of(state, len(columns[0])))


def runs_on_batches(op: NumpyOp) -> bool:
    """Whether `op` can take a stacked batch in place of its samples. A subclass with its own `forward` cannot."""
    return type(op).forward is BatchedOp.forward and not op._per_sample  # type: ignore[attr-defined]


class LambdaOp(NumpyOp):
    """Applies a function. After a `Batch` op and in a Network's `pops`, it is applied to the whole batch.

    Args:
        fn: Takes one argument per input, and returns one value per output.
    """

    def __init__(
        self, fn: Callable[..., Any], inputs: Keys = None, outputs: Keys = None, mode: Keys = None, ds_id: Keys = None
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.fn = _check_function(fn, "LambdaOp's fn")
        self.in_list = True

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        return self.fn(*data)

    def forward_batch(self, data: Any, state: Mapping[str, Any]) -> Any:
        return self.forward(data, state)

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(calls_user_code=True)


class Delete(NumpyOp):
    """Removes keys, so that they are neither batched nor passed on.

    Args:
        keys: The keys to remove.
    """

    def __init__(self, keys: Keys, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(keys, None, mode, ds_id)

    def forward(self, data: Any, state: Mapping[str, Any]) -> None:
        return None

    def forward_batch(self, data: Any, state: Mapping[str, Any]) -> None:
        return None

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(removes=self.inputs)


@dataclass(frozen=True)
class FilteredData:
    """Stands for a sample that a `RemoveIf` removed. `replacement` is that op's."""

    replacement: bool = True


class RemoveIf(NumpyOp):
    """Leaves out samples. Later ones fill the batch. After a `Batch` op, it leaves out whole batches.

    Args:
        fn: Takes one argument per input, and returns True to remove the sample.
        replacement: True keeps a training epoch's length, by going through the data again for as many samples as were
            removed. False shortens the epoch, so that no sample is seen twice, as in eval and test mode it always is.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        replacement: bool = True,
        inputs: Keys = None,
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__(inputs, None, mode, ds_id)
        if not isinstance(replacement, bool):
            raise TypeError(f"replacement must be True or False, but got {replacement!r}. Pass keys as inputs=...")
        self.fn = _check_function(fn, "RemoveIf's fn")
        self.replacement = replacement
        self.in_list = True

    def forward(self, data: Any, state: Mapping[str, Any]) -> FilteredData | None:
        return FilteredData(self.replacement) if truth(self.fn(*data), "RemoveIf's fn") else None

    def forward_batch(self, data: Any, state: Mapping[str, Any]) -> FilteredData | None:
        return self.forward(data, state)

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(filters=True)


class Batch(NumpyOp):
    """Sets how samples become a batch. The ops after it get whole batches, through their `forward_batch`.

    Args:
        batch_size: Overrides the Pipeline's batch size.
        drop_last: Leave out a last batch that is not full. In a test it holds only if `mode` names "test".
        pad_value: Pad samples of unequal shape with this value, at the end of each axis. A dict gives each key its own.
        collate_fn: Takes the list of samples, each a dict, and returns the batch as a dict.
        bucket_by: A key whose length varies. The samples of 32 batches at a time are sorted by it and then batched, so
            that little is padded. Where the data is shuffled, so are those batches. `predict` keeps its rows' order.
    """

    def __init__(
        self,
        batch_size: int | None = None,
        drop_last: bool = False,
        pad_value: float | str | Mapping[str, float | str] | None = None,
        collate_fn: Callable[[list[dict[str, Any]]], Mapping[str, Any]] | None = None,
        mode: Keys = None,
        ds_id: Keys = None,
        *,
        bucket_by: str | None = None,
    ) -> None:
        super().__init__(None, None, mode, ds_id)
        if pad_value is not None and collate_fn is not None:
            raise ValueError("Batch takes a pad_value or a collate_fn, not both. Pad inside the collate_fn.")
        if isinstance(pad_value, Mapping):
            pad_value = dict(pad_value)
            valid = all(isinstance(key, str) and np.isscalar(value) for key, value in pad_value.items())
        else:
            valid = pad_value is None or np.isscalar(pad_value)
        if not valid:
            raise TypeError(f"pad_value must be one number or string, or a dict of them by key, but got {pad_value!r}.")
        if bucket_by is not None and not (isinstance(bucket_by, str) and bucket_by):
            raise TypeError(f"bucket_by takes the name of one key, such as 'ids', but got {bucket_by!r}.")
        self.bucket_by = bucket_by
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.drop_last = drop_last
        self.pad_value: Any = pad_value
        self.collate_fn = None if collate_fn is None else _check_function(collate_fn, "collate_fn")
        self._negated = any(name.startswith("!") for name in parse_keys(mode, "mode"))

    def drops_last_in(self, mode: str) -> bool:
        """Whether a last batch that is not full is left out in `mode`."""
        return bool(self.drop_last) and (mode != "test" or ("test" in self.mode and not self._negated))

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(batches=True)


def truth(answer: Any, asked: str) -> bool:
    """The yes or no that the user's function `asked` gave."""
    if np.size(answer) != 1:
        raise ValueError(
            f"{asked} must return one True or False, but returned {np.size(answer)} values. Use np.any or np.all."
        )
    return bool(answer)


def _check_function(fn: Any, argument: str) -> Any:
    if not callable(fn):
        raise TypeError(f"{argument} must be a function, but got {fn!r}.")
    return fn
