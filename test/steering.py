"""Scripted results, and an in-memory stand-in for a checkpoint, to test traces with."""

import json

import numpy as np
from tiny import batches, estimator, regression

from fe._core.modes import Phase
from fe._core.nest import map_leaves
from fe.backend._dispatch import handle_of
from fe.backend._update import read_slot
from fe.summary.system import Bookmark
from fe.trace.trace import Stage, Trace
from fe.util import to_number

STEPS = 3


def make(model, traces, epochs=3, with_eval=True, log_steps=1, **update):
    """An Estimator with STEPS batches in each epoch."""
    return estimator(regression(model, **update), batches(STEPS), epochs, with_eval, traces=traces, log_steps=log_steps)


def fit(model, traces, epochs=3, **options):
    return make(model, traces, epochs, **options).fit(verbose=0).history


class Scripted(Trace):
    """Logs the given result for each epoch."""

    def __init__(self, results, key="accuracy", mode="eval"):
        super().__init__(outputs=key, mode=mode)
        self.results = results

    def on_epoch_end(self, data):
        data.write_with_log(self.outputs[0], self.results[self.system.epoch_idx - 1])


class Checkpoints(Trace):
    """Keeps the run's state after every batch and epoch and at the end, and goes on from `resume` if given.

    The optimizer must have no state but its rate.
    """

    def __init__(self, model, resume=None):
        super().__init__()
        self.model, self.resume, self.kept = model, resume, []
        self._bookmark = None

    def _stage(self):
        return Stage.SAVE

    def on_begin(self, data):
        if not (state := self.resume):
            return
        system, handle = self.system, handle_of(self.model)
        handle.assign(list(handle.variables().values()), state["variables"])
        handle.set_lr(state["lr"])
        handle.record.updates.set(state["updates"])
        system.network.load_state_dict(state["network"])
        self._bookmark = system._bookmark = state["bookmark"]
        system.global_step, system.epoch_idx = state["step"], state["bookmark"].phase.epoch
        for trace, saved in zip(system._traces, state["traces"], strict=True):
            trace.load_state_dict(saved)

    def on_batch_end(self, data):
        self._keep(self.system._loader.state_dict())

    def on_epoch_end(self, data):
        self._keep(None)

    def on_end(self, data):
        self._keep(None, self._bookmark)

    def _keep(self, cursor, bookmark=None):
        system, handle = self.system, handle_of(self.model)
        phase = Phase(system.mode, system.epoch_idx, system.ds_id)
        self._bookmark = bookmark or Bookmark(phase, system.batch_idx, cursor)
        traces = [trace.state_dict() for trace in system._traces]
        json.dumps(map_leaves(lambda leaf: None if isinstance(leaf, np.ndarray) else leaf, traces), allow_nan=False)
        self.kept.append(
            {
                "variables": [np.array(to_number(value)) for value in handle.read(list(handle.variables().values()))],
                "lr": handle.get_lr(),
                "updates": read_slot(handle.record.updates),
                "network": system.network.state_dict(),
                "bookmark": self._bookmark,
                "step": system.global_step,
                "traces": traces,
            }
        )

    def after(self, mode, epoch, batch=None):
        """The state after a batch, or after a mode's whole part of an epoch."""
        for state in self.kept:
            phase, batch_idx, cursor = state["bookmark"]
            if phase[:2] == (mode, epoch) and (cursor is None if batch is None else batch_idx == batch):
                return state
        raise LookupError((mode, epoch, batch))
