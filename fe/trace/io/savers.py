"""Traces that write a model's weights."""

import contextlib
import json
import math
import re
import secrets
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fe._core.data import Data
from fe._core.errors import check_count, warn
from fe._core.files import Location, PathLike, as_path, as_text, file_name, names_in, write_file
from fe._core.previous import Previous, set_aside_since
from fe._plan.spec import KnownWeights, TraceSpec
from fe._report.models import hash_weights
from fe._report.weights import is_averaged
from fe.backend._dispatch import backend_module, handle_of
from fe.backend.training import load_model, write_weights
from fe.summary import System
from fe.trace.adapt._claim import claim, forget_ending, holds, is_resumable, keep_from_ending, undo_ending
from fe.trace.adapt._monitor import Monitor
from fe.trace.adapt._run import engine_of, traces_beside
from fe.trace.io._pretrained import pretrained_names, write_pretrained
from fe.trace.trace import Trace, say


class _Saver(Trace):
    """What both savers do.

    Attributes:
        model: The model.
        save_dir: The folder.
    """

    model: Any
    save_dir: Location
    save_architecture: bool

    def _set_up(
        self, model: Any, save_dir: PathLike, weights_name: str | None, save_architecture: bool, save_base: bool
    ) -> None:
        if not save_base and handle_of(model).record.base is None:
            raise ValueError("save_base=False is for a model with peft's adapters. Add them inside model_fn.")
        self.save_base = save_base
        self.model, self.save_dir, self.save_architecture = model, as_path(save_dir, "save_dir"), save_architecture
        self._model_name = handle_of(model).name
        # The name may hold folders.
        self._subfolder, _, self._weights_name = (weights_name or "").rpartition("/")
        if weights_name and (weights_name.startswith("/") or ".." in re.split(r"[/\\]", weights_name)):
            raise ValueError(f"weights_name must name a file within save_dir, but got {weights_name!r}.")
        self._claim: dict[str, Any] | None = None
        self._restored = False
        self._step: int | None = None
        """The train step of the latest weights that it has dealt with, or at which the run began."""
        self._last: list[str] = []
        """The files of the weights that a stopped run ended with."""

    @property
    def _folder(self) -> Location:
        return self.save_dir / self._subfolder

    def _names(self, stem: str) -> list[str]:
        """The files of one save."""
        return [stem + handle_of(self.model).suffix, *[f"{stem}.keras"] * self.save_architecture]

    def _paths(self, stem: str) -> list[Location]:
        return [self._folder / name for name in self._names(stem)]

    def _save(self, stem: str) -> None:
        handle, path = handle_of(self.model), self._paths(stem)[0]
        if self.save_base:
            write_weights(handle, self._folder / stem, False, self.save_architecture)
        else:
            backend_module("torch", "frozen").save_without_base(handle, path)
        say(self, f"Saved model to {path}")

    def _begin(self) -> None:
        """Meet, before the first epoch, what would make saving fail after it."""
        self._restored, self._last, handle = False, [], handle_of(self.model)
        self._step = getattr(getattr(self, "system", None), "global_step", None)
        self._folder.mkdir(parents=True, exist_ok=True)
        if self.save_architecture and handle.built:
            with tempfile.TemporaryDirectory() as trial:
                handle.save(Path(trial, "trial"), False, True)

    def _last_stem(self) -> str:
        raise NotImplementedError

    def _save_last(self) -> None:
        """Keep the weights that a stopped run ends with, unless it has dealt with them."""
        engine = engine_of(self)
        if engine and not self._last and self._step != engine.progress.step and _was_stopped(self.system):
            stem = self._last_stem()
            if not (engine.replayed and all(path.is_file() for path in self._paths(stem))):
                self._save(stem)
            self._last = self._names(stem)

    def _saver_state(self) -> dict[str, Any]:
        return {"model": self._model_name, "claim": self._claim, "step": self._step}

    def _load_saver_state(self, state: Mapping[str, Any]) -> None:
        self._restored, self._claim, self._step = True, state.get("claim"), state.get("step", self._step)
        if not handle_of(self.model).record.named:  # Its automatic name counts the models that this process has built.
            self._model_name = state.get("model", self._model_name)

    def _kept(self) -> list[Location]:
        raise NotImplementedError


def saved_by(trace: Trace) -> list[Location]:
    """The files that `trace` has written and kept, if it is a saver."""
    return [*trace._kept(), *(trace._folder / name for name in trace._last)] if isinstance(trace, _Saver) else []


def _was_stopped(system: System) -> bool:
    """Whether anything but the count of its epochs ends the run."""
    return system.stop_training or system.engine.timed_out or system.engine.duration.by_steps


def _is_partial(trace: Trace) -> bool:
    """Whether the train epoch that ends here is shorter than it would be in a longer run."""
    engine = engine_of(trace)
    if not (engine and engine.progress.ending):
        return False
    every = engine.duration.eval_every
    return engine.progress.step % every > 0 if every else "train" in engine.progress.cursors


class ModelSaver(_Saver):
    """Writes a model's weights after train epochs, as `<name>_epoch_<n>.pt` or `<name>_epoch_<n>.weights.h5`.

    A run that is stopped between two saves, by a trace, `steps` or `max_time`, also leaves `<name>_step_<n>`, until a
    resume has trained on. A new run first moves an earlier one's files to `previous/<number>`.

    Args:
        model: A model from `fe.build`.
        save_dir: The folder or URI, which is made if need be.
        frequency: Save after the epochs whose number this divides.
        max_to_keep: Keep only this many of the newest epochs. None or 0 keeps all. Only what this trace wrote is
            ever deleted.
        weights_name: The `<name>`. By default the model's name.
        save_architecture: Also write the whole Keras model, as `.keras`. torch has no such file.
        save_base: With False, a file has only hashes of the frozen base under peft's adapters, which loading checks.
    """

    def __init__(
        self,
        model: Any,
        save_dir: PathLike,
        frequency: int = 1,
        max_to_keep: int | None = None,
        weights_name: str | None = None,
        save_architecture: bool = False,
        *,
        save_base: bool = True,
    ) -> None:
        super().__init__(mode="train")
        self._set_up(model, save_dir, weights_name, save_architecture, save_base)
        self.frequency = check_count("frequency", frequency)
        self.max_to_keep = None if max_to_keep is None else check_count("max_to_keep", max_to_keep, 0)
        self._saves: list[list[str]] = []
        """The names of the files of each save that is kept, oldest first."""
        self._inherited: list[str] = []
        """The `_step_` files of the run that this one follows with `initial_epoch`."""
        self._outdated: list[str] = []
        """Those that this run wrote when it last stopped."""

    @property
    def _name(self) -> str:
        return self._weights_name or file_name(self._model_name)

    def _found(self, unit: str) -> dict[str, int]:
        """The files in the folder that are named after an "epoch" or a "step", with its number."""
        endings = "|".join(map(re.escape, self._names("")))
        pattern = re.compile(rf"{re.escape(self._name)}_{unit}_(\d+)({endings})")
        return {found[0]: int(found[1]) for found in map(pattern.fullmatch, names_in(self._folder)) if found}

    def on_begin(self, data: Data) -> None:
        self._begin()

    def _start(self, previous: Previous) -> None:
        resumed = self.system.engine.resumed
        goes_on = (self._restored and not previous.taken_over) if resumed else not previous.new_run
        if not (goes_on and holds(self._claim, self._folder, self._name, [path.name for path in self._kept()])):
            self._saves = []
            if (resumed or previous.new_run) and not self.system.engine.replayed:
                epochs = [name for name, number in self._found("epoch").items() if number % self.frequency == 0]
                previous.move(self._folder / name for name in (*epochs, *self._found("step")))
        if not self._restored or previous.taken_over:
            self._inherited = list(self._found("step"))
        self._outdated = [name for name in self._found("step") if name not in self._inherited]
        self._claim = claim(self._folder, self._name)

    def on_epoch_end(self, data: Data) -> None:
        epoch = self.system.epoch_idx
        if epoch % self.frequency or _is_partial(self):
            return
        self._save(stem := f"{self._name}_epoch_{epoch}")
        names, self._step = self._names(stem), getattr(self.system, "global_step", None)
        self._saves = [*(save for save in self._saves if save != names), names]
        while self.max_to_keep and len(self._saves) > self.max_to_keep:
            self._outdated += self._saves.pop(0)
        self._remove_outdated()

    def on_end(self, data: Data) -> None:
        self._save_last()
        if (engine := engine_of(self)) and not engine.replayed:
            self._remove_outdated()

    def _remove_outdated(self) -> None:
        for name in set(self._outdated) - set(self._last):
            (self._folder / name).unlink(missing_ok=True)
        self._outdated = []

    def _last_stem(self) -> str:
        return f"{self._name}_step_{self.system.global_step}"

    def _kept(self) -> list[Location]:
        return [self._folder / name for save in self._saves for name in save]

    def state_dict(self) -> dict[str, Any]:
        saves = [list(save) for save in self._saves]
        return {"saves": saves, "inherited": list(self._inherited), **self._saver_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load_saver_state(state)
        self._saves, self._inherited = [list(save) for save in state["saves"]], list(state.get("inherited", ()))

    def __fe_spec__(self) -> TraceSpec:
        return replace(
            super().__fe_spec__(),
            fit_only=True,
            folders=(self._folder,),
            files=lambda: self._paths(f"{self._name}_epoch_*"),
            on_start=self._start,
        )


class BestModelSaver(Monitor, _Saver):
    """Writes a model's weights, as `<model>_best_<metric>`, each time an eval result is the best so far.

    It logs `since_best_<metric>`, and the best result as `min_<metric>` or `max_<metric>`. NaN is never the best. A
    later `fit` with the same trace has to beat the earlier best, and any other new run first moves the file to
    `previous/<number>`. A run that is stopped with weights that were not evaluated leaves those as
    `<model>_unevaluated_<metric>`, until a resume has evaluated again.

    Args:
        model: A model from `fe.build`.
        save_dir: The folder or URI, which is made if need be.
        metric: The key to follow, or `key|ds_id` for one data set's result. None means the model's loss.
        save_best_mode: "min" or "max". None takes it from the trace that writes `metric`, or else from its name.
        weights_name: Another name for the file, without its suffix.
        load_best_final: Put the best weights back into the model when training ends.
        save_architecture: Also write the whole Keras model, as `.keras`. torch has no such file.
        save_base: With False, a file has only hashes of the frozen base under peft's adapters, which loading checks.
        save_pretrained: Also write the best Hugging Face model, or its adapter, for `from_pretrained(save_dir)`.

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
        *,
        save_base: bool = True,
        save_pretrained: bool = False,
    ) -> None:
        super().__init__(metric, save_best_mode, ("metric", "save_best_mode"), model=model)
        self._set_up(model, save_dir, weights_name, save_architecture, save_base)
        self.load_best_final = load_best_final
        self._pretrained = pretrained_names(model) if save_pretrained else []
        self.model_path: str | None = None
        self._run = secrets.token_hex(8)
        self._ahead: float | None = None
        """After a resume: the result of the weights in the file, which may have been written after the checkpoint."""
        self._weights: list[Any] | None = None
        """The hash and epoch of the weights in the file, and whether they are a moving average."""
        self._outdated: list[Location] = []
        """The unevaluated weights that this run wrote when it last stopped."""
        if metric:
            self._name_outputs()

    @property
    def metric(self) -> str:
        """The key that is followed."""
        return self._key

    @property
    def _stem(self) -> str:
        return self._weights_name or file_name(f"{self._model_name}_best_{self._key}")

    def _names(self, stem: str) -> list[str]:
        return [*super()._names(stem), *(self._pretrained if stem == self._stem else ())]

    def _last_stem(self) -> str:
        own = self._weights_name and f"{self._weights_name}_unevaluated"
        return own or file_name(f"{self._model_name}_unevaluated_{self._key}")

    @property
    def _note(self) -> Location:
        """Where a run with checkpoints keeps the result of the saved weights, until it ends."""
        return self._folder / f".{self._stem}.json"

    def _bind(self) -> None:
        super()._bind()
        self._name_outputs()

    def _name_outputs(self) -> None:
        self.outputs = [f"since_best_{self._key}", f"{self._facing}_{self._key}"]

    def on_begin(self, data: Data) -> None:
        super().on_begin(data)
        self._begin()
        self._outdated = []

    def _start(self, previous: Previous) -> None:
        engine, paths, unevaluated = self.system.engine, self._paths(self._stem), self._paths(self._last_stem())
        goes_on = self._restored or (self.model_path is not None and not engine.resumed)
        names = [path.name for path in (*paths, *unevaluated)]
        is_own = goes_on and not previous.taken_over and holds(self._claim, self._folder, self._stem, names)
        best = paths[0] if is_own else None
        if is_own and self._restored:
            self._outdated = unevaluated
            undo_ending([] if engine.progress.ending else paths)
        elif engine.replayed:
            best = set_aside_since(paths[0], self._claim["previous"]) if goes_on and self._claim else None
        else:
            previous.move([*unevaluated, *([] if is_own else paths)])
            previous.copy(paths if is_own and previous.new_run else [])
            self._note.unlink(missing_ok=True)
            forget_ending(paths)
        if best and (self.model_path is None or best.is_file()):
            self.model_path = self.model_path and as_text(best)
        else:
            if engine.replayed and self.load_best_final:
                warn(f"BestModelSaver has no best weights of this run in {paths[0]}, so the model keeps its last.")
            self._start_over()
            self.model_path = self._ahead = self._weights = None
        self._claim = claim(self._folder, self._stem)

    def on_epoch_end(self, data: Data) -> None:
        if self._improved(data) and not (self._ahead is not None and self.monitor_op(self._ahead, self.best)):
            self._save_best()
        self._step = getattr(self.system, "global_step", None)
        self._remove_outdated()
        data.write_with_log(self.outputs[0], self.since_best)
        data.write_with_log(self.outputs[1], self.best)

    def _save_best(self) -> None:
        keep_from_ending(self, paths := self._paths(self._stem))
        if self._pretrained:
            write_pretrained(self.model, self._folder)
        self._save(self._stem)
        self.model_path = as_text(paths[0])
        if engine_of(self):
            averaged = is_averaged(self.model, (trace.__fe_spec__() for trace in traces_beside(self)))
            self._weights = [hash_weights(self.model), self.system.epoch_idx, averaged]
        if is_resumable(self) and not self.system.engine.progress.ending:
            write_file(self._note, json.dumps({"run": self._run, "best": repr(self.best), "weights": self._weights}))

    def _known(self, model: object, name: str) -> list[KnownWeights]:
        if not (self._weights and model is self.model):
            return []
        digest, epoch, averaged = self._weights
        return [KnownWeights(digest, epoch, averaged, self._key)]

    def _remove_outdated(self) -> None:
        while self._outdated:
            self._outdated.pop().unlink(missing_ok=True)

    def on_end(self, data: Data) -> None:
        self._save_last()
        if self._ahead is None or not self.monitor_op(self._ahead, self.best):
            self._note.unlink(missing_ok=True)
        if self.model_path is None and self.since_best and math.isinf(self.best):
            warn(f"BestModelSaver saved nothing, as {self._key!r} was never finite.")
        if self.model_path and self.load_best_final:
            for trace in traces_beside(self):
                if isinstance(trace, _Saver):  # Its own `on_end` may come too late for the last weights.
                    trace._save_last()
            load_model(self.model, self.model_path)
            say(self, f"Restored model from {as_path(self.model_path)}")

    def _kept(self) -> list[Location]:
        return [as_path(self.model_path).with_name(name) for name in self._names(self._stem)] if self.model_path else []

    def state_dict(self) -> dict[str, Any]:
        own = {"saved": self.model_path is not None, "run": self._run, "weights": self._weights}
        return {**super().state_dict(), **own, **self._saver_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self._faces_as(state):
            return
        super().load_state_dict(state)
        self._load_saver_state(state)
        self._run, self._ahead, path = state["run"], None, self._paths(self._stem)[0]
        self._weights = state.get("weights")
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            note = json.loads(self._note.read_text())
            if note["run"] == self._run and path.is_file():
                self._ahead, self._weights = float(note["best"]), note.get("weights")
        self.model_path = as_text(path) if state["saved"] or self._ahead is not None else None

    def __fe_spec__(self) -> TraceSpec:
        return replace(
            super().__fe_spec__(),
            folders=(self._folder,),
            files=lambda: [*self._paths(self._stem), *self._paths(self._last_stem())],
            weights=self._known,
            on_start=self._start,
        )
