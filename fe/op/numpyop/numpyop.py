"""The base classes of ops on NumPy data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.op import Op, name_outputs, read_inputs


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
