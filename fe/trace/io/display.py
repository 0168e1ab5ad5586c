"""Traces that show or save pictures."""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fe import _display
from fe._core.data import Data
from fe._core.errors import DataError, check_count, warn
from fe._core.files import Location, PathLike, as_path, names_in
from fe._core.keys import Keys, parse_keys, to_list, unique
from fe._core.modes import MODES, selects
from fe._core.part import made_at
from fe._core.previous import Previous
from fe._display import _output
from fe._display.display import ColorMap, check_parts, color_maps, samples_of
from fe._plan.spec import Every, TraceSpec
from fe.summary import Summary
from fe.summary.logs import plot_logs
from fe.trace.adapt._run import engine_of
from fe.trace.trace import Trace, say

_SAMPLES_OF_A_BATCH = 8


class _BatchPictures(Trace):
    """Draws some of the batches."""

    def __init__(
        self,
        inputs: list[str],
        name: str,
        batch_limit: int | None,
        frequency: int | str | None,
        save_dir: PathLike | None,
        mode: Keys,
        ds_id: Keys,
    ) -> None:
        super().__init__(unique(inputs), None, mode, ds_id)
        self._name = name
        self._limit = None if batch_limit is None else check_count("batch_limit", batch_limit)
        self._every = Every.parse("epoch" if frequency is None else frequency, "frequency")
        if not any(self._every):
            raise ValueError(f"With frequency={frequency!r}, {type(self).__name__} would show nothing. Use 1 or more.")
        self._folder = None if save_dir is None else _folder(save_dir)
        self._placed = any(value is not None for value in (frequency, save_dir, mode, ds_id))

    def _picture(self, data: Data, limit: int | None) -> Any:
        raise NotImplementedError

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if self._every.steps:
            due = (system.global_step if system.mode == "train" else system.batch_idx) % self._every.steps == 0
        else:
            due = _batch_in_epoch(self) == 1 and self._every.at_epoch(system)
        if not due:
            return
        figure = self._picture(data, self._limit).prepare()
        if self._folder is None:
            _output.view(figure, self._name, wait=False)
        else:
            when = (system.mode, system.ds_id, "epoch", system.epoch_idx, "batch", _batch_in_epoch(self))
            _save(self, figure, _path(self._folder, self._name, *when))

    def __fe_spec__(self) -> TraceSpec:
        return _saving(super().__fe_spec__(), self, self._folder, [self._name], of_batches=True)


class BatchDisplay(_BatchPictures):
    """Shows or saves a column with a picture of each sample of a batch, as `fe.util.BatchDisplay` draws it.

    Args:
        image: The key of the images.
        text: The key of words or numbers for each sample.
        masks: The key of the masks.
        bboxes: The key of the boxes, as rows of `(x, y, width, height)` that may end in a label.
        keypoints: The key of the keypoints, as rows of `(x, y)` that may end in a label.
        mask_threshold: Show just where the masks reach this value.
        color_map: matplotlib's name of the colours for a gray image, or a pair: for that, and for a heat map.
        title: The heading, and the start of the file's name. By default the first key.
        batch_limit: The most samples to show. None shows the whole batch.
        frequency: A number of batches such as 100 or "100s", or "batch" for each. Or a number of epochs such as "2e",
            or "epoch", the default, for the first batch of each data set.
        save_dir: Write `<title>_<mode>[_<ds_id>]_epoch_<n>_batch_<n>.png` here, instead of showing the picture.
        mode: The modes to run in.
        ds_id: The data sets to run on.
    """

    def __init__(
        self,
        image: str | None = None,
        text: str | None = None,
        masks: str | None = None,
        bboxes: str | None = None,
        keypoints: str | None = None,
        mask_threshold: float | None = None,
        color_map: ColorMap = ("gray", "turbo"),
        title: str | None = None,
        batch_limit: int | None = None,
        frequency: int | str | None = None,
        save_dir: PathLike | None = None,
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        check_parts(image, text, masks, bboxes, keypoints)
        color_maps(color_map)
        given = {"image": image, "masks": masks, "text": text, "bboxes": bboxes, "keypoints": keypoints}
        self._parts = {part: key for part, key in given.items() if key is not None}
        keys = parse_keys(list(self._parts.values()), "Each of image, text, masks, bboxes and keypoints")
        super().__init__(keys, title or keys[0], batch_limit, frequency, save_dir, mode, ds_id)
        self._style: dict[str, Any] = {"title": self._name, "mask_threshold": mask_threshold, "color_map": color_map}

    def _picture(self, data: Data, limit: int | None) -> _display.BatchDisplay:
        limit = min(filter(None, (limit, self._limit)), default=None)
        parts: dict[str, Any] = {part: samples_of(data[key], repr(key), limit) for part, key in self._parts.items()}
        return _display.BatchDisplay(**parts, **self._style)


class GridDisplay(_BatchPictures):
    """Shows or saves several columns of a batch side by side.

    Args:
        columns: BatchDisplay traces, which say what each column holds. Do not give them to the Estimator too.
        batch_limit: The most samples to show. None shows the whole batch.
        frequency: How often, as for BatchDisplay.
        save_dir: Write `<title>_<mode>[_<ds_id>]_epoch_<n>_batch_<n>.png` here, instead of showing the picture.
        title: The name of the window, and the start of the file's name.
        mode: The modes to run in.
        ds_id: The data sets to run on.
    """

    def __init__(
        self,
        columns: Sequence[BatchDisplay],
        batch_limit: int | None = None,
        frequency: int | str | None = None,
        save_dir: PathLike | None = None,
        title: str = "grid",
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        self._columns = to_list(columns)
        if not self._columns or not all(isinstance(column, BatchDisplay) for column in self._columns):
            raise TypeError(f"columns takes a list of fe.trace.io.BatchDisplay traces, but got {columns!r}.")
        if any(column._placed for column in self._columns):
            warn("A column's own frequency, save_dir, mode and ds_id have no effect. Set them on the GridDisplay.")
        keys = [key for column in self._columns for key in column.inputs]
        super().__init__(keys, title, batch_limit, frequency, save_dir, mode, ds_id)

    def _picture(self, data: Data, limit: int | None) -> _display.GridDisplay:
        return _display.GridDisplay([column._picture(data, limit) for column in self._columns])


class _KeyPictures(Trace):
    """Draws what other traces write at the end of an epoch or a run, or else the first batch of an epoch."""

    def __init__(self, inputs: Keys, mode: Keys) -> None:
        super().__init__(inputs, None, mode)
        if not self.inputs:
            raise ValueError(f"{type(self).__name__} needs the keys of the pictures, but got {inputs!r}.")

    def _emit(self, figure: Any, key: str, *when: Any) -> None:
        raise NotImplementedError

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if _batch_in_epoch(self) == 1:
            self._draw(data, system.mode, system.ds_id, "epoch", system.epoch_idx, batched=True)

    def on_epoch_end(self, data: Data) -> None:
        self._draw(data, self.system.mode, "epoch", self.system.epoch_idx)

    def on_end(self, data: Data) -> None:
        self._draw(data)

    def _draw(self, data: Data, *when: Any, batched: bool = False) -> None:
        for key in self.inputs:
            if key in data:
                self._emit(self._figure(data[key], key, batched), key, *when)

    def _figure(self, value: Any, key: str, batched: bool) -> Any:
        if isinstance(value, _display.Display):
            return value.prepare()
        if hasattr(value, "savefig"):
            return value
        if (items := to_list(value)) and all(isinstance(item, Summary) for item in items):
            return plot_logs(items)
        try:
            if isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > (2 if batched else 3):
                images = samples_of(value, key, _SAMPLES_OF_A_BATCH if batched else None)
                return _display.BatchDisplay(image=images, title=key).prepare()
            return _display.ImageDisplay(image=value, title=key).prepare()
        except DataError as error:
            raise DataError(
                f"{type(self).__name__} cannot draw {key!r}. It takes a display from fe.util, a matplotlib Figure, "
                f"Summaries, an image or a batch of images. {error}\n{made_at(self)}"
            ) from None


class ImageSaver(_KeyPictures):
    """Saves pictures as `<key>_<mode>_epoch_<n>.png`, or as `<key>.png` if they are written at the end of the run.

    Args:
        inputs: The keys of displays from `fe.util`, matplotlib Figures, Summaries or images. Of a key that comes with
            each batch, the epoch's first 8 samples are saved, for each data set.
        save_dir: The folder or URI, which is made if need be. By default the working directory.
        mode: The modes to run in.
    """

    def __init__(self, inputs: Keys, save_dir: PathLike = os.curdir, mode: Keys = ("eval", "test")) -> None:
        super().__init__(inputs, mode)
        self._folder = _folder(save_dir)

    def _emit(self, figure: Any, key: str, *when: Any) -> None:
        _save(self, figure, _path(self._folder, key, *when))

    def __fe_spec__(self) -> TraceSpec:
        return _saving(super().__fe_spec__(), self, self._folder, self.inputs, of_batches=False)


class ImageViewer(_KeyPictures):
    """Shows pictures in the notebook, or in a window for each key.

    Args:
        inputs: The keys, as for ImageSaver.
        mode: The modes to run in.
        interactive: Pause the run until the window is closed.
    """

    def __init__(self, inputs: Keys, mode: Keys = ("eval", "test"), interactive: bool = False) -> None:
        super().__init__(inputs, mode)
        self._interactive = interactive

    def _emit(self, figure: Any, key: str, *when: Any) -> None:
        _output.view(figure, key, wait=self._interactive)


def _batch_in_epoch(trace: Trace) -> int:
    """The number of the batch, from 1. Under `eval_every`, a train epoch counts on across passes and data sets."""
    system, engine = trace.system, engine_of(trace)
    if engine and engine.duration.eval_every and system.mode == "train":
        return system.global_step - engine.progress.steps_before
    return system.batch_idx


def _save(trace: Trace, figure: Any, path: Location) -> None:
    """A `fit` has set earlier pictures aside as it began. `evaluate` and `test` do so where they change one."""
    engine = engine_of(trace)
    if engine and engine.replayed and path.is_file():
        return
    with Previous().keeping(path) if engine and not engine.plan.fits else contextlib.nullcontext():
        _output.save(figure, path)
    say(trace, f"Saved image to {path}")


def _saving(
    spec: TraceSpec, trace: Trace, folder: Location | None, names: Sequence[str], of_batches: bool
) -> TraceSpec:
    """`spec`, for a trace that saves pictures whose names begin with one of `names`."""
    if folder is None:
        return spec
    modes = [mode for mode in MODES if selects(trace.mode, mode)]

    def files() -> list[Location]:
        places = itertools.product(names, modes, trace.ds_id or [""])
        stems = (_path(folder, *place, "epoch").stem for place in places)
        return [folder / f"{stem}_*{'_batch_*' * of_batches}.png" for stem in stems]

    def start(previous: Previous) -> None:
        if previous.new_run or previous.taken_over:
            name = "|".join(re.escape(_path(folder, name).stem) for name in names)
            when = rf"_({'|'.join(modes)})(_.+)?_epoch_\d+"
            pattern = re.compile(rf"({name})({when}_batch_\d+)\.png" if of_batches else rf"({name})({when})?\.png")
            previous.move(folder / name for name in names_in(folder) if pattern.fullmatch(name))

    return replace(spec, folders=(folder,), files=files, on_start=start, knows_files=False)


def _folder(save_dir: PathLike) -> Location:
    folder = as_path(save_dir, "save_dir").absolute()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"save_dir must be a folder, but {folder} is a file.")
    return folder


def _path(folder: Location, *parts: Any) -> Location:
    """A file in `folder`, whatever the keys and titles among `parts` hold. Names that differ stay different."""
    name = "_".join(str(part) for part in parts if part != "")
    return folder / (re.sub(r'[\x00-\x1f<>:"/\\|?*%]', lambda found: f"%{ord(found[0]):02X}", name) + ".png")
