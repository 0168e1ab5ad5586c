"""Turn log files into Summaries and plots."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fe._core.errors import DataError, warn
from fe._core.files import Location, PathLike, as_path, found_in
from fe._core.keys import Keys, to_list
from fe.summary.logs._reader import read_runs
from fe.summary.logs.log_plot import visualize_logs
from fe.summary.summary import Summary, average_summaries

__all__ = ["parse_log_dir", "parse_log_file", "parse_log_files"]


def parse_log_file(file_path: PathLike, file_extension: str) -> Summary:
    """Read the `FastEstimator-...` lines of a run's output, ignoring whatever else the file holds.

    Of several runs in one file, the last is returned, with a warning.

    Args:
        file_path: The file, which may be compressed.
        file_extension: The ending to remove from the file's name, which gives the Summary's.
    """
    path = as_path(file_path)
    *earlier, last = read_runs(path, _without(path.name, file_extension))
    if earlier:
        warn(f"{path} holds {len(earlier) + 1} runs, of which this is the last. parse_log_files reads them all.")
    return last


def parse_log_files(
    file_paths: PathLike | Iterable[PathLike],
    log_extension: str = ".txt",
    smooth_factor: float = 0,
    save: bool = False,
    save_path: PathLike | None = None,
    ignore_metrics: Keys = None,
    include_metrics: Keys = None,
    pretty_names: bool = False,
    group_by: str | None = None,
) -> list[Summary]:
    """Plot the runs in some log files together, and return their Summaries.

    Args:
        file_paths: The files.
        log_extension: The ending to remove from a file's name, which gives its run's.
        smooth_factor: As for `plot_logs`.
        save: Whether to save the plot rather than show it: as `logs.png` beside the first file, unless `save_path`.
        save_path: The file, or the existing folder, to save the plot in.
        ignore_metrics: As for `plot_logs`.
        include_metrics: As for `plot_logs`.
        pretty_names: As for `plot_logs`.
        group_by: A regular expression with a group, such as `(.*)_seed[0-9]+`. Runs whose file names give the same
            text for that group are drawn as their `average_summaries`.
    """
    paths = [as_path(path) for path in to_list(file_paths)]
    if not paths:
        raise ValueError("file_paths is empty. Name at least one log file.")
    summaries = read_files(paths, log_extension, group_by)
    target = _target(save, save_path, paths[0].parent)
    visualize_logs(summaries, target, smooth_factor, pretty_names, ignore_metrics, include_metrics)
    return summaries


def parse_log_dir(
    dir_path: PathLike,
    log_extension: str = ".txt",
    recursive_search: bool = False,
    smooth_factor: float = 0,
    save: bool = False,
    save_path: PathLike | None = None,
    ignore_metrics: Keys = None,
    include_metrics: Keys = None,
    pretty_names: bool = False,
    group_by: str | None = None,
) -> list[Summary]:
    """Like `parse_log_files`, for the files in `dir_path` that end in `log_extension`.

    With `recursive_search`, those in its subfolders count too. One that is not a log is left out, with a warning.
    """
    folder = as_path(dir_path)
    paths = find_files(folder, log_extension, recursive_search)
    summaries = read_files(paths, log_extension, group_by, optional=paths)
    target = _target(save, save_path, folder)
    visualize_logs(summaries, target, smooth_factor, pretty_names, ignore_metrics, include_metrics)
    return summaries


def find_files(folder: Location, extension: str, recursive: bool) -> list[Location]:
    """The files with that ending, in order of name, less hidden ones."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder.")
    paths = [
        path
        for path in found_in(folder, "**/*" if recursive else "*")
        if path.name.lower().endswith(extension.lower())
        and path.is_file()
        and not any(part.startswith(".") for part in Path(str(path)).relative_to(str(folder)).parts)
    ]
    if not paths:
        raise FileNotFoundError(
            f"{folder} holds no file that ends in {extension!r}. Name another extension"
            + ("." if recursive else ", or search its subfolders too.")
        )
    return paths


def read_files(
    paths: Sequence[Location], extension: str, group_by: str | None, optional: Sequence[Location] = ()
) -> list[Summary]:
    """The runs in `paths`, named by what tells the paths apart. Those in `optional` need not be logs."""
    pattern = _compiled(group_by)
    paths = list({os.path.abspath(str(path)): path for path in paths}.values())
    root = os.path.commonpath([os.path.dirname(os.path.abspath(str(path))) for path in paths])
    summaries, skipped = [], []
    groups: dict[str, list[Summary]] = {}
    for path in paths:
        relative = Path(os.path.relpath(str(path), root)).as_posix()
        try:
            runs = read_runs(path, _without(relative, extension))
        except DataError as error:
            if path not in optional:
                raise
            skipped.append(error)
            continue
        if pattern and (found := pattern.search(relative)) and found[1]:
            groups.setdefault(found[1], []).extend(runs)
            continue
        if len(runs) > 1:
            for number, run in enumerate(runs, 1):
                run.name = f"{run.name} (run {number})"
        summaries += runs
    if len(skipped) == len(paths):
        raise skipped[0]
    for fault in skipped:
        warn(f"A file was left out. {fault}")
    if pattern and not groups:
        raise ValueError(f"group_by, {group_by!r}, matches none of the files' names, such as {paths[0].name!r}.")
    return [average_summaries(f"{name} (n={len(runs)})", runs) for name, runs in groups.items()] + summaries


def _compiled(group_by: str | None) -> re.Pattern[str] | None:
    if group_by is None:
        return None
    try:
        pattern = re.compile(group_by)
    except re.error as error:
        raise ValueError(f"group_by, {group_by!r}, is not a regular expression: {error}.") from None
    if not pattern.groups:
        raise ValueError(f"group_by, {group_by!r}, needs parentheses around the shared name, as in '(.*)_seed[0-9]+'.")
    return pattern


def _without(name: str, extension: str) -> str:
    return re.sub(rf"(?<=.)\.?{re.escape(extension.lstrip('.'))}$", "", name, count=1, flags=re.IGNORECASE)


def _target(save: bool, save_path: PathLike | None, folder: Location) -> Location | None:
    if save_path is None:
        return folder / "logs.png" if save else None
    path = as_path(save_path)
    return path / "logs.png" if path.is_dir() else path
