"""The trace that writes TensorBoard's logs."""

import copy
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, warn
from fe._core.files import PathLike, as_path
from fe._core.keys import WILDCARD, Keys, base_key, ds_key, parse_keys, to_list, unique
from fe._core.modes import Phase
from fe._plan.node import resolve
from fe._plan.spec import Every, TraceSpec
from fe._state.lease import LeaseLost
from fe.backend._dispatch import handle_of, to_number
from fe.backend._handle import ModelHandle
from fe.backend._math import get_math
from fe.trace.adapt._run import engine_of, from_batches, loss_keys, network_of
from fe.trace.io._cells import as_text, per_sample
from fe.trace.trace import Trace, say

if TYPE_CHECKING:
    from fe.trace.io._events import RunFolder

_MOST_IMAGES = 64
_MOST_POINTS = 5000
_LONGEST_VECTOR = 100
_SPRITE_SIDE = 32


class TensorBoard(Trace):
    """Writes logs for TensorBoard to `<log_dir>/<time>/<mode>/`. It never imports TensorFlow.

    Each `fit` gets a new folder, which a resumed run and a later `test` go on in. The x axis is the train step in all
    modes. A frequency is a number of steps (100 or "100s"), of epochs ("2e"), "step", "epoch", or None for never.

    Args:
        log_dir: The folder or URI to give to `tensorboard --logdir`.
        update_freq: How often to write train scalars and images. Eval and test write theirs once in each epoch. With a
            frequency in steps, a loss's mean over the train epoch is tagged `<key>/epoch_mean`.
        write_graph: Whether to draw the ops of each mode, joined by their keys, with the layers of their models.
        write_images: Keys that hold a batch of images, or a display from `fe.util`. Up to 64 are shown in one grid.
        weight_histogram_freq: How often to write a histogram of each weight, tagged like `<model>_fc1/bias`.
        paint_weights: Whether to write a picture of each weight too: with the histograms, or else after each epoch.
        embedding_freq: How often to write embeddings. By epochs, they hold the epoch's first 5,000 samples. By steps,
            they hold one train batch, and those of eval and test are written after each epoch.
        write_embeddings: Keys that hold a vector for each sample, for the projector.
        embedding_labels: For each of `write_embeddings`, the key of the samples' labels, or None.
        embedding_images: For each of `write_embeddings`, the key of the samples' images, or None.
        hparams: Your own hyperparameters by name. They join the epochs, batch size, optimizers and learning rates.
    """

    def __init__(
        self,
        log_dir: PathLike = "logs",
        update_freq: int | str | None = 100,
        write_graph: bool = True,
        write_images: Keys = None,
        weight_histogram_freq: int | str | None = None,
        paint_weights: bool = False,
        embedding_freq: int | str | None = "epoch",
        write_embeddings: Keys = None,
        embedding_labels: str | list[str | None] | None = None,
        embedding_images: str | list[str | None] | None = None,
        *,
        hparams: Mapping[str, Any] | None = None,
    ) -> None:
        self._images = parse_keys(write_images, "write_images")
        vectors = parse_keys(write_embeddings, "write_embeddings")
        labels = _one_for_each(vectors, embedding_labels, "embedding_labels")
        sprites = _one_for_each(vectors, embedding_images, "embedding_images")
        self._embeddings = list(zip(vectors, labels, sprites, strict=True))
        super().__init__(inputs=unique([WILDCARD, *self._images, *vectors, *filter(None, labels + sprites)]))
        if not isinstance(hparams, Mapping | None):
            raise TypeError(f"hparams takes a dict such as {{'dropout': 0.1}}, but got {hparams!r}.")
        self.log_dir = as_path(log_dir, "log_dir")
        self._hparams = dict(hparams or {})
        self._write_graph = write_graph
        self._updates = Every.parse(update_freq, "update_freq")
        self._histograms = Every.parse(weight_histogram_freq, "weight_histogram_freq")
        self._paintings = (self._histograms if any(self._histograms) else Every(epochs=1)) if paint_weights else None
        self._projections = Every.parse(embedding_freq, "embedding_freq")
        self._folder: RunFolder | None = None
        self._restored: Mapping[str, Any] | None = None
        """The state of the files that it was resumed from, until the training writes again."""
        self._forget()

    def _bind(self) -> None:
        self.inputs = from_batches(self, self.inputs)

    def _forget(self) -> None:
        self._settings: dict[str, Any] = {}
        """The hyperparameters, until they are written."""
        self._drawn: list[str] = []
        """The modes that have a graph."""
        self._shown: list[str] = []
        """The tags of the images that this epoch has written once."""
        self._latest: tuple[int, list[str]] = (0, [])
        """The last train step with values, and their tags."""
        self._points: dict[str, dict[str, list[Any]]] = {}
        self._projected: dict[str, int] = {}

    def _open(self) -> "RunFolder":
        from fe.trace.io._events import RunFolder, projector

        if self._folder is None:
            self._folder = RunFolder.create(self.log_dir)
        if self._restored:
            self._folder.rewind(self._restored)
            for mode in ("train", "eval"):
                projector.rewind(self._folder.spool.local / mode, self._projected.get(mode, 0))
            self._restored = None
        return self._folder

    def on_begin(self, data: Data) -> None:
        self._restored = None
        if self._folder is None or getattr(self.system, "mode", None) not in ("eval", "test"):
            self._folder = None
            self._forget()
            self._settings = self._collect_settings()
        self._open()

    def on_epoch_begin(self, data: Data) -> None:
        from fe.trace.io._events import ROOT, values

        self._shown, self._points = [], {}
        if self._settings:  # Not in `on_begin`, after which a resumed run moves back to its first folder.
            folder = self._open()
            folder.write_values(ROOT, 0, values.hyperparameters(self._settings, folder.path.name))
            self._settings = {}
            say(self, f"Writing logs to {folder.path}")

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if self._write_graph and system.mode not in self._drawn:
            self._draw()
        if self._updates.at_step(system):
            self._write(self._scalars(data), self._pictures(data, batched=True))
        elif self._images and (system.mode != "train" or self._updates.at_epoch(system)):
            self._write(self._pictures(data, batched=True, once=True))
        if self._histograms.at_step(system):
            self._write(self._weights())
        if self._embeddings:
            every = self._projections
            if every.at_step(system) or every.at_epoch(system) or (every.steps and system.mode != "train"):
                self._collect_points(data)
            if every.at_step(system):
                self._project()

    def on_epoch_end(self, data: Data) -> None:
        system = self.system
        training = system.mode == "train"
        if not training or self._updates.steps or self._updates.at_epoch(system):
            means = loss_keys(self) if training and self._updates.steps else []
            self._write(self._scalars(data, means), self._pictures(data, batched=False))
        if training and (self._paintings or self._histograms).at_epoch(system):
            self._write(self._weights())
        self._project()

    def on_close(self, error: BaseException | None) -> None:
        if self._folder:
            self._folder.close(flush=not isinstance(error, LeaseLost))

    def _write(self, *groups: Iterator[Any]) -> None:
        mode, step = self.system.mode, self.system.global_step or 0
        found = [value for group in groups for value in group]
        if mode == "train":  # An epoch ends at the step of its last batch.
            written = self._latest[1] if self._latest[0] == step else []
            found = [value for value in found if value.tag not in written]
            self._latest = (step, written + [value.tag for value in found])
        self._open().write_values(mode, step, found)

    def _scalars(self, data: Data, means: list[str] | None = None) -> Iterator[Any]:
        from fe.trace.io._events import values

        logs, losses = data.read_logs(), loss_keys(self)
        for key, value in data.items():
            if key in losses:  # It may hold a value for each sample.
                value = to_number(value).mean()
            if not (isinstance(value, numbers.Real) or key in logs or getattr(value, "shape", None) == ()):
                continue
            try:
                array = to_number(value)
            except ValueError:  # A ragged list.
                continue
            tag = f"{key}/epoch_mean" if means and base_key(key) in means else key
            if array.dtype.kind in "biuf" and array.size == 1:
                yield values.scalar(tag, float(array.item()))
            elif array.dtype.kind in "biuf" and array.ndim == 1 and array.size <= _LONGEST_VECTOR:
                yield from (values.scalar(f"{tag}/{index}", float(number)) for index, number in enumerate(array))

    def _pictures(self, data: Data, batched: bool, once: bool = False) -> Iterator[Any]:
        from fe.trace.io._events import pictures, values

        for key in self._images:
            tag = self._tag(key) if batched else key
            if key in data and tag not in self._shown:
                if once:
                    self._shown.append(tag)
                if found := pictures.to_pictures(data[key], key, batched, _MOST_IMAGES):
                    yield values.image(tag, pictures.tile(found, gap=2))

    def _tag(self, key: str) -> str:
        return ds_key(key, getattr(self.system, "ds_id", None) or "")

    def _handles(self) -> list[ModelHandle]:
        return sorted(map(handle_of, getattr(network_of(self), "models", ())), key=lambda handle: handle.name)

    def _weights(self) -> Iterator[Any]:
        from fe.trace.io._events import pictures, values

        for handle in self._handles():
            channels_first = get_math(handle.framework.name).channel_axis == 1
            if not handle.built:
                continue
            for name, weight in handle.weights().items():
                tag, array = f"{handle.name}_{name}", to_number(handle.read([weight])[0])
                if any(self._histograms):
                    yield values.histogram(tag, array)
                if self._paintings and array.size:
                    yield values.image(f"{tag}/image", pictures.paint(array, channels_first))

    def _draw(self) -> None:
        from fe.trace.io._events import graph

        system, network = self.system, network_of(self)
        self._drawn.append(system.mode)
        if network is not None:
            phase = Phase(system.mode, getattr(system, "pass_idx", None) or 1, getattr(system, "ds_id", None) or "")
            before = resolve(getattr(getattr(system, "pipeline", None), "ops", ()), phase, "pipeline op ")
            after = resolve(getattr(network, "pops", ()), phase, "postprocessing op ")
            stages = [("Pipeline", before), ("Network", network.runtime.nodes(phase)), ("Postprocessing", after)]
            self._open().write(system.mode, graph_def=graph.draw(stages))

    def _collect_settings(self) -> dict[str, Any]:
        system, engine = self.system, engine_of(self)
        duration = engine and engine.duration
        found = {
            "epochs": duration.passes if duration else getattr(system, "total_epochs", None),
            "steps": duration and duration.steps,
            "eval_every": duration and duration.eval_every,
            "batch_size": getattr(getattr(system, "pipeline", None), "batch_size", None),
        }
        found = {name: value for name, value in found.items() if isinstance(value, int)}
        for handle in self._handles():
            if (optimizer := getattr(handle.model, "current_optimizer", None)) is not None:
                found[f"{handle.name}_optimizer"] = type(optimizer).__name__
                found[f"{handle.name}_initial_lr"] = float(f"{handle.get_lr():.7g}")
        return {str(name): _setting(value) for name, value in {**found, **self._hparams}.items()}

    def _collect_points(self, data: Data) -> None:
        from fe.trace.io._events import pictures

        for key, labels, sprites in self._embeddings:
            if key not in data:
                continue
            points = self._points.setdefault(self._tag(key), {"vectors": [], "labels": [], "sprites": []})
            room = _MOST_POINTS - sum(map(len, points["vectors"]))
            if room <= 0:
                continue
            array = to_number(data[key])
            if not array.ndim or array.dtype.kind not in "biuf":
                raise DataError(f"write_embeddings needs numbers for each sample, but {key!r} is {data[key]!r}.")
            vectors = np.array(array[:room].reshape(len(array[:room]), -1), np.float32)
            added: dict[str, list[Any]] = {"vectors": [vectors]}
            for name in (name for name in (labels, sprites) if name):
                if name not in data or len(per_sample(data[name])) != len(array):
                    raise DataError(f"{name!r} must hold one item for each of the {len(array)} samples of {key!r}.")
            if labels:
                added["labels"] = [as_text(label) for label in per_sample(data[labels])[:room]]
            if sprites:
                found = pictures.to_pictures(data[sprites], sprites, True, room)
                added["sprites"] = [np.stack([pictures.thumbnail(picture, _SPRITE_SIDE) for picture in found])]
            for part, items in added.items():
                points[part] += items

    def _project(self) -> None:
        from fe.trace.io._events import projector

        mode, step = self.system.mode, self.system.global_step or 0
        for tag, points in self._points.items():
            if len({part.shape[1] for part in points["vectors"]}) > 1:
                warn(f"TensorBoard leaves out the embedding {tag!r}, whose size differs between batches.")
                continue
            folder = self._open()
            folder.write(mode, step=step)  # TensorBoard looks only in folders that have events.
            sprites = [sprite for part in points["sprites"] for sprite in part]
            vectors = np.concatenate(points["vectors"])
            self._projected[mode] = projector.add(
                folder.spool.local / mode, step, tag, vectors, points["labels"], sprites
            )
        self._points = {}

    def state_dict(self) -> dict[str, Any]:
        progress = {
            "settings": self._settings,
            "drawn": self._drawn,
            "shown": self._shown,
            "latest": list(self._latest),
            "points": self._points,
            "projected": self._projected,
        }
        return {"files": self._restored or (self._folder and self._folder.state_dict()), **copy.deepcopy(progress)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on in the folder of `state`, where the next event replaces what the training wrote after that."""
        from fe.trace.io._events import RunFolder

        state = copy.deepcopy(dict(state))
        self._settings, self._drawn, self._shown = state["settings"], state["drawn"], state["shown"]
        self._latest, self._points, self._projected = tuple(state["latest"]), state["points"], state["projected"]
        self.on_close(None)
        self._restored = state["files"]
        self._folder = RunFolder.of(self.log_dir, state["files"]) if state["files"] else None

    def _is_due(self) -> bool:
        system = self.system
        writes = system.batch_idx == 1 or self._updates.at_step(system) or self._histograms.at_step(system)
        return bool(writes or self._images or self._embeddings)

    def __fe_spec__(self) -> TraceSpec:
        spec = replace(super().__fe_spec__(), every=self._histograms, due=self._is_due)
        return replace(spec, folders=(self.log_dir,), bind=self._bind)


def _one_for_each(embeddings: list[str], keys: Any, argument: str) -> list[str | None]:
    listed = [None] * len(embeddings) if keys is None else to_list(keys)
    parse_keys([key for key in listed if key is not None], argument)
    if len(listed) != len(embeddings):
        raise ValueError(
            f"{argument} needs a key, or None, for each of write_embeddings, which are {embeddings}, but got {keys!r}."
        )
    return listed


def _setting(value: Any) -> bool | float | str:
    """A hyperparameter as one of the types that TensorBoard shows."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return float(value) if isinstance(value, numbers.Real) and np.isfinite(float(value)) else str(value)
