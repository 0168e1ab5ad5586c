"""The trace that lets a run stop anywhere and go on as if it had not."""

import datetime
import math
import os
import time
from pathlib import Path
from typing import Any

from fe._core.data import Data
from fe._core.errors import GraphError, check_count, warn
from fe._core.files import PathLike
from fe._core.modes import Phase
from fe._core.part import made_at
from fe._state import setup
from fe._state.codec import pack, unpack
from fe._state.signals import HeldSignals, leave
from fe._state.state import RunState
from fe._state.store import Store, listed
from fe.backend._dispatch import handle_of
from fe.summary.system import Bookmark
from fe.trace.trace import Stage, Trace


class RestoreWizard(Trace):
    """Saves the whole state of `fit`, so that running the same script again continues it, bit for bit.

    Besides the times set here, it saves after the last epoch, when a trace sets `stop_training`, and on SIGTERM or
    Ctrl-C, which end the run after the present step. Checkpoints are written in the background.

    Args:
        directory: Where the checkpoints go. One run uses it at a time, and other files in it are left alone.
        frequency: Save after the epochs whose number this divides, once they have been evaluated.
        every_steps: Also save after the training steps whose number this divides.
        every_minutes: Also save when this long has passed since the last checkpoint, in training or evaluation.
        keep: How many checkpoints to keep. With two or more, a damaged one is not the end of the run.
    """

    every_worker = True
    _fit_only = True

    def __init__(
        self,
        directory: PathLike,
        frequency: int = 1,
        *,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        keep: int = 2,
    ) -> None:
        super().__init__()
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"directory must be the path of a folder, but got {directory!r}.")
        if every_minutes is not None and not (isinstance(every_minutes, int | float) and every_minutes > 0):
            raise ValueError(f"every_minutes must be a number above 0, or None, but got {every_minutes!r}.")
        self.directory = Path(directory).expanduser().absolute()
        self.frequency, self.keep = check_count("frequency", frequency), check_count("keep", keep)
        self.every_steps = None if every_steps is None else check_count("every_steps", every_steps)
        self.every_minutes = every_minutes
        self._store: Store | None = None
        self._signals: HeldSignals | None = None
        self._found: tuple[Any, Path] | None = None

    def should_restore(self) -> bool:
        """Whether the directory holds a checkpoint, so that `fit` would go on from there."""
        return self.directory.is_dir() and bool(listed(self.directory, ""))

    def _stage(self) -> Stage:
        return Stage.SAVE

    def _bind(self) -> None:
        if sum(trace._stage() is Stage.SAVE for trace in self.system._traces) > 1:
            raise GraphError(f"A run can have only one RestoreWizard.\n{made_at(self)}")
        if not any(item is self for item in self.system._roster._items):
            raise GraphError(f"RestoreWizard must see every epoch, so take it out of its scheduler.\n{made_at(self)}")

    def _steps_to_next(self, step: int) -> int | None:
        return self.every_steps and -step % self.every_steps

    # Resuming

    def _resume(self) -> None:
        """Move the data and the counters to the checkpoint, before the warm-up reads anything."""
        system, group = self.system, self.system._group
        self._warned = set[str]()
        if not group.rank:
            self._store = Store(self.directory, self.keep)
            self._found = self._store.load()
        if group.size > 1:
            sent = group.broadcast(self._found and pack(self._found))
            self._found = sent and unpack(sent)
        if self._found is None:
            return
        saved, path = self._found
        place = saved["place"]
        setup.require_same(saved["setup"]["data"], setup.describe_data(system, place["epoch"]), path)
        if all(handle_of(model).built for model in system.network._models()):
            setup.require_same(saved["setup"]["models"], setup.describe_models(system), path)
        RunState(system).load_data(saved["data"])
        phase = Phase(place["mode"], place["epoch"], place["ds_id"])
        system._bookmark = Bookmark(phase, place["batch"], place["cursor"])
        system.epoch_idx, system.global_step = place["epoch"], place["step"]

    def on_begin(self, data: Data) -> None:
        found, self._found = self._found, None
        # Frozen layers are saved only once the run has changed them, so that a script is free to start otherwise.
        self._flags = None if found and found[0]["trainable"] else self._trainable()
        if found:
            self._restore(*found)
        self._signals = HeldSignals()
        self._restart_clock()

    def _restore(self, saved: Any, path: Path) -> None:
        system, state = self.system, RunState(self.system)
        setup.require_same(saved["setup"]["models"], setup.describe_models(system), path)
        state.load_models(saved["models"])
        state.load_ops(saved["ops"])
        state.load_parts(self._traces(), saved["traces"], only=system._roster.present)
        for model, flags in zip(system.network._models(), saved["trainable"] or (), strict=False):
            handle_of(model).set_trainable_flags(flags)
        state.load_history(saved["history"])
        state.load_workers(saved["workers"])
        system.network._select_optimizers(system.epoch_idx)

        done = f"step {system.global_step}, in epoch {system.epoch_idx} of {system.total_epochs}"
        if system.stop_training:
            self._say(f"This run stopped early at {done}, so nothing is left to train.")
        elif system._is_done(system.total_epochs, self._last_mode(system.total_epochs)):
            self._say(f"This run finished at {done}, so nothing is left to train. Raise `epochs` to go on.")
        else:
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            system._resumes.append({"step": system.global_step, "epoch": system.epoch_idx, "time": now})
            self._say(f"Resuming after {done}, from {path}")
            before, current = saved["setup"]["arithmetic"], setup.describe_arithmetic(system)
            changes = [
                f"the {key} was {old} and is {current[key]}" for key, old in before.items() if current[key] != old
            ]
            if changes and self._store:
                warn(f"The last digits may differ from those of an unbroken run, since {', and '.join(changes)}.")

    # Saving

    def on_epoch_begin(self, data: Data) -> None:
        if self.system.stop_training:
            self._save(inside=True)

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if not system._ahead:
            counted = system.mode == "train" and self._steps_to_next(system.global_step) == 0
            self._save_if(counted, inside=True)

    def on_epoch_end(self, data: Data) -> None:
        system, epoch = self.system, self.system.epoch_idx
        counted = epoch % self.frequency == 0 or epoch == system.total_epochs
        self._save_if(counted and system.mode == self._last_mode(epoch), inside=False)

    def _save_if(self, counted: bool, inside: bool) -> None:
        system, group = self.system, self.system._group
        signal, late = self._signals.pending if self._signals else 0, time.monotonic() >= self._due
        if group.size > 1:
            signal, late = map(max, zip(*group.gather((signal, late)), strict=True))
        if self._store:
            self._store.check()
        if counted or late or signal or system.stop_training:
            self._save(inside)
        if signal:
            if self._store:
                self._store.wait()
            group.gather(None)  # A launcher ends all workers as soon as one has left.
            self._say(f"Saved step {system.global_step} in {self.directory}. Run the script again to go on.")
            leave(signal)

    def _save(self, inside: bool) -> None:
        system, state = self.system, RunState(self.system)
        system.network._faults.settle()
        workers = state.save_workers()
        if self._store:
            flags = self._trainable()
            saved = {
                "place": self._place(inside),
                "setup": {
                    "data": setup.describe_data(system, system.epoch_idx),
                    "models": setup.describe_models(system),
                    "arithmetic": setup.describe_arithmetic(system),
                },
                "data": state.save_data(),
                "models": state.save_models(),
                "trainable": None if flags == self._flags else flags,
                "ops": state.save_ops(),
                "traces": state.save_parts(self._traces()),
                "history": state.save_history(),
                "workers": workers,
            }
            self._store.save(saved)
            self._warn_of_limits(state.lost)
        self._restart_clock()

    def _place(self, inside: bool) -> dict[str, Any]:
        system = self.system
        place = {"mode": system.mode, "epoch": system.epoch_idx, "step": system.global_step}
        if inside and system._loader is None:  # The epoch has begun, but no batch is read yet.
            first = system.pipeline.get_ds_ids(system.epoch_idx, system.mode)[0]
            return {**place, "ds_id": first, "batch": 0, "cursor": {}}
        cursor = system._loader.state_dict() if inside else None
        return {**place, "ds_id": system.ds_id, "batch": system.batch_idx, "cursor": cursor}

    def _warn_of_limits(self, lost: set[str]) -> None:
        if new := sorted(lost - self._warned):
            warn(
                f"RestoreWizard cannot save {', '.join(new)}: that is not plain data. If it changes during a run, "
                "define state_dict and load_state_dict."
            )
        if limits := [limit for limit in setup.inexact_parts(self.system) if limit not in self._warned]:
            warn(f"A resumed run may differ from an unbroken one: {'; '.join(limits)}.")
        self._warned.update(new, limits)

    def _close(self, error: BaseException | None) -> None:
        store, signals, self._store, self._signals, self._found = self._store, self._signals, None, None, None
        try:
            if store:
                store.close(wait=not (signals and signals.hurried))
        finally:
            if signals:
                signals.restore()
        if signals and signals.pending and error is None:
            leave(signals.pending)

    def _restart_clock(self) -> None:
        self._due = time.monotonic() + 60 * (self.every_minutes or math.inf)

    def _last_mode(self, epoch: int) -> str:
        return "eval" if self.system.pipeline.get_ds_ids(epoch, "eval") else "train"

    def _traces(self) -> list[Any]:
        return [trace for trace in self.system._traces if trace not in self.system._merging]

    def _trainable(self) -> list[list[bool]]:
        return [handle_of(model).trainable_flags() for model in self.system.network._models()]
