"""Scripted results, and a checkpoint of every moment, to test traces with."""

import shutil
import tempfile
from pathlib import Path

from tiny import batches, estimator, regression

from fe._state.store import Reader, name_of
from fe.trace.io import RestoreWizard
from fe.trace.trace import Trace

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


class Checkpoints(RestoreWizard):
    """Keeps the run's state after every batch and epoch, and goes on from `resume`, which is one of those, if given."""

    def __init__(self, resume=None):
        self.folder = tempfile.TemporaryDirectory()
        super().__init__(self.folder.name, every_minutes=1e-12, keep=1000, accept_changes=True)
        if resume:
            path = Path(resume.path)
            needed = [path, path.with_name(name_of(resume.before_ending))] if resume.before_ending else [path]
            for folder in needed:
                shutil.copytree(folder, self.directory / folder.name)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

    @property
    def kept(self):
        reader = Reader(self.directory)
        found = [reader.read(number) for number in reader.numbers()]
        for checkpoint in found:
            checkpoint.folder = self.folder  # It lasts as long as they do.
        return found

    def after(self, mode, epoch, batch=None):
        """The state after a batch, or after a mode's whole part of an epoch."""
        for checkpoint in self.kept:
            place = checkpoint.snapshot.shared["progress"]
            stage = {"train": ("training", "trained"), "eval": ("evaluating", "evaluated")}[mode][batch is None]
            if (place["stage"], place["epoch"]) == (stage, epoch) and (
                batch is None or batch == place["cursors"][mode][1]
            ):
                return checkpoint
        raise LookupError((mode, epoch, batch))
