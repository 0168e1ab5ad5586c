"""Traces that write a model's weights."""

import contextlib
import json
import math
import os
import secrets
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fe._core.data import Data
from fe._core.errors import check_count, warn
from fe._core.files import PathLike, atomic_path
from fe._plan.spec import TraceSpec
from fe.backend._dispatch import handle_of
from fe.backend.training import load_model
from fe.trace.adapt._monitor import Monitor
from fe.trace.adapt._run import traces_beside
from fe.trace.trace import Trace, say

_NOT_IN_NAMES = str.maketrans(dict.fromkeys('/\\:*?"<>|' if os.name == "nt" else "/", "_"))


def _folder(save_dir: PathLike) -> Path:
    if not isinstance(save_dir, str | os.PathLike):
        raise TypeError(f"save_dir must be the path of a folder, but got {save_dir!r}.")
    return Path(save_dir).expanduser()


def _check_saving(model: Any, save_dir: Path, architecture: bool) -> None:
    """Meet, before the first epoch, what would make saving fail after it."""
    try:
        save_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tmp-", dir=save_dir) as trial:
            handle = handle_of(model)
            if architecture and handle.built:
                handle.save(Path(trial, "trial"), False, True)
    except OSError as error:
        error.add_note(f"save_dir must be a folder that can be written to, but {save_dir} is not.")
        raise


class ModelSaver(Trace):
    """Writes a model's weights after train epochs, as `<name>_epoch_<n>.pt` or `<name>_epoch_<n>.weights.h5`.

    Args:
        model: A model from `fe.build`.
        save_dir: The folder, which is made if need be.
        frequency: Save after the epochs whose number this divides.
        max_to_keep: Keep only this many of the newest saves. None or 0 keeps all. Only what this trace wrote is
            ever deleted.
        weights_name: The `<name>`. By default the model's name.
        save_architecture: Also write the whole Keras model, as `.keras`. torch has no such file.
    """

    def __init__(
        self,
        model: Any,
        save_dir: PathLike,
        frequency: int = 1,
        max_to_keep: int | None = None,
        weights_name: str | None = None,
        save_architecture: bool = False,
    ) -> None:
        super().__init__(mode="train")
        self._name = weights_name or handle_of(model).name
        self.model, self.save_dir, self.save_architecture = model, _folder(save_dir), save_architecture
        self.frequency = check_count("frequency", frequency)
        self.max_to_keep = None if max_to_keep is None else check_count("max_to_keep", max_to_keep, 0)
        self._saves: list[list[str]] = []
        """The names of the files of each save that is kept, oldest first."""

    def on_begin(self, data: Data) -> None:
        _check_saving(self.model, self.save_dir, self.save_architecture)

    def on_epoch_end(self, data: Data) -> None:
        epoch = self.system.epoch_idx
        if epoch % self.frequency:
            return
        stem = self.save_dir / f"{self._name}_epoch_{epoch}"
        paths = handle_of(self.model).save(stem, False, self.save_architecture)
        say(self, f"Saved model to {paths[0]}")
        names = [path.name for path in paths]
        self._saves = [*(save for save in self._saves if save != names), names]
        while self.max_to_keep and len(self._saves) > self.max_to_keep:
            for name in self._saves.pop(0):
                stem.with_name(name).unlink(missing_ok=True)

    def state_dict(self) -> dict[str, Any]:
        return {"saves": [list(save) for save in self._saves]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saves = [list(save) for save in state["saves"]]

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), fit_only=True, folders=(self.save_dir,))


class BestModelSaver(Monitor):
    """Writes a model's weights, as `<model>_best_<metric>`, each time an eval result is the best so far.

    It logs `since_best_<metric>`, and the best result as `min_<metric>` or `max_<metric>`. NaN is never the best. A
    later `fit` with the same trace has to beat the earlier best.

    Args:
        model: A model from `fe.build`.
        save_dir: The folder, which is made if need be.
        metric: The key to follow, or `key|ds_id` for one data set's result. None means the model's loss.
        save_best_mode: "min" or "max". None takes it from the trace that writes `metric`, or else from its name.
        weights_name: Another name for the file, without its suffix.
        load_best_final: Put the best weights back into the model when training ends.
        save_architecture: Also write the whole Keras model, as `.keras`. torch has no such file.

    Attributes:
        monitor_op: `monitor_op(a, b)` tells whether `a` is better than `b`.
        best: The best result so far.
        since_best: The number of results since then.
        model_path: The file of the best weights, once there is one.
    """

    def __init__(
        self,
        model: Any,
        save_dir: PathLike,
        metric: str | None = None,
        save_best_mode: str | None = None,
        weights_name: str | None = None,
        load_best_final: bool = False,
        save_architecture: bool = False,
    ) -> None:
        super().__init__(metric, save_best_mode, ("metric", "save_best_mode"), model=model)
        self._model_name, self._weights_name = handle_of(model).name, weights_name
        self.model, self.save_dir = model, _folder(save_dir)
        self.load_best_final, self.save_architecture = load_best_final, save_architecture
        self.model_path: str | None = None
        self._run = secrets.token_hex(8)
        self._ahead: float | None = None
        """After a resume: the result of the weights in the file, which may have been written after the checkpoint."""
        if metric:
            self._name_outputs()

    @property
    def metric(self) -> str:
        """The key that is followed."""
        return self._key

    @property
    def _stem(self) -> Path:
        return self.save_dir / (self._weights_name or f"{self._model_name}_best_{self._key}".translate(_NOT_IN_NAMES))

    @property
    def _note(self) -> Path:
        """Where a run with checkpoints keeps the result of the saved weights, until it ends."""
        return self._stem.with_name(f".{self._stem.name}.json")

    def _bind(self) -> None:
        super()._bind()
        self._name_outputs()

    def _name_outputs(self) -> None:
        self.outputs = [f"since_best_{self._key}", f"{self._facing}_{self._key}"]

    def on_begin(self, data: Data) -> None:
        super().on_begin(data)
        _check_saving(self.model, self.save_dir, self.save_architecture)

    def on_epoch_end(self, data: Data) -> None:
        if self._improved(data) and not (self._ahead is not None and self.monitor_op(self._ahead, self.best)):
            self.model_path = str(handle_of(self.model).save(self._stem, False, self.save_architecture)[0])
            if any(trace.__fe_spec__().checkpoints for trace in traces_beside(self)):
                with atomic_path(self._note) as temporary:
                    temporary.write_text(json.dumps({"run": self._run, "best": repr(self.best)}))
            say(self, f"Saved model to {self.model_path}")
        data.write_with_log(self.outputs[0], self.since_best)
        data.write_with_log(self.outputs[1], self.best)

    def on_end(self, data: Data) -> None:
        if self._ahead is None or not self.monitor_op(self._ahead, self.best):
            self._note.unlink(missing_ok=True)
        if self.model_path is None and self.since_best and math.isinf(self.best):
            warn(f"BestModelSaver saved nothing, as {self._key!r} was never finite.")
        if self.model_path and self.load_best_final:
            load_model(self.model, self.model_path)
            say(self, f"Restored model from {self.model_path}")

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "saved": self.model_path is not None, "run": self._run}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._run, self._ahead = state["run"], None
        path = Path(f"{self._stem}{handle_of(self.model).suffix}")
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            note = json.loads(self._note.read_text())
            if note["run"] == self._run and path.is_file():
                self._ahead = float(note["best"])
        self.model_path = str(path) if state["saved"] or self._ahead is not None else None

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), folders=(self.save_dir,))
