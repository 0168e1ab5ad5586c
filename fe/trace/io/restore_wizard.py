"""The trace that lets a run stop anywhere and go on as if it had not."""

import dataclasses

from fe._core.errors import check_choice, check_count
from fe._core.files import Location, PathLike, as_path
from fe._plan.spec import CheckpointPolicy, Every, TraceSpec
from fe._state.store import Reader
from fe.trace.trace import Trace


class RestoreWizard(Trace):
    """Has the whole state of `fit` saved, so that running the same script again continues it, bit for bit.

    Besides the times set here, it saves at the end of the run, when a trace sets `stop_training`, and on SIGTERM or
    Ctrl-C, which end the run after the present step. Checkpoints are written in the background. Without a `fit`,
    `test`, `evaluate`, `predict` and `export` use the weights of the run in the directory.

    Args:
        directory: The folder or URI of the checkpoints. One run uses it at a time, and other files are left alone.
        frequency: Save after the epochs whose number this divides, once they have been evaluated.
        every_steps: Also save after the training steps whose number this divides.
        every_minutes: Also save when this long has passed since the last checkpoint, in training or evaluation.
        keep: How many checkpoints to keep. With two or more, a damaged one is not the end of the run.
        accept_changes: Go on although the seed, the data, an op or an optimizer differs from the saved run's. The
            script's values win, and a Traceability report lists each change.
    """

    def __init__(
        self,
        directory: PathLike | Location,
        frequency: int = 1,
        *,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        keep: int = 2,
        accept_changes: bool = False,
    ) -> None:
        super().__init__()
        if every_minutes is not None and not (isinstance(every_minutes, int | float) and every_minutes > 0):
            raise ValueError(f"every_minutes must be a number above 0, or None, but got {every_minutes!r}.")
        self.directory = as_path(directory, "directory").absolute()
        self.frequency, self.keep = check_count("frequency", frequency), check_count("keep", keep)
        self.every_steps = None if every_steps is None else check_count("every_steps", every_steps)
        self.every_minutes = every_minutes
        self.accept_changes = check_choice("accept_changes", accept_changes, (True, False))

    def should_restore(self) -> bool:
        """Whether the directory holds a checkpoint, so that `fit` would go on from there."""
        return bool(Reader(self.directory).numbers())

    def __fe_spec__(self) -> TraceSpec:
        every = Every(self.every_steps or 0, self.frequency)
        policy = CheckpointPolicy(self.directory, every, self.every_minutes, self.keep, self.accept_changes)
        return dataclasses.replace(super().__fe_spec__(), fit_only=True, every=every, checkpoints=policy)
