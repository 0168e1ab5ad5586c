"""The history of a run."""

import functools
import numbers
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from fe._core.interval import ValWithError
from fe._core.keys import to_list
from fe.backend._dispatch import framework_name, to_number

__all__ = ["Summary", "ValWithError", "average_summaries"]


class Summary:
    """What a run logged.

    Args:
        name: The experiment's name.
        system_config: Anything that describes the run, kept as it is.

    Attributes:
        history: Plain Python or NumPy values, as `history[mode][key][global_step]`.
        profile: After `fit(profile=True)`, the seconds spent, by part of the run and then by op or trace.
    """

    def __init__(self, name: str | None, system_config: Any = None) -> None:
        self.name = name
        self.system_config = system_config
        self.profile: dict[str, dict[str, float]] = {}
        self.history: dict[str, dict[str, dict[int, Any]]] = defaultdict(functools.partial(defaultdict, dict))

    def merge(self, other: "Summary") -> None:
        """Add the history of `other` to this one. Where both have a step, that of `other` wins."""
        for mode, keys in other.history.items():
            for key, steps in keys.items():
                self.history[mode][key].update(steps)

    def __repr__(self) -> str:
        return f"Summary({self.name!r}, { ({mode: sorted(keys) for mode, keys in self.history.items()}) })"


def average_summaries(name: str, summaries: Iterable[Summary]) -> Summary:
    """The mean of several runs, at each step over those that logged it.

    Numbers become a ValWithError that spans one sample standard deviation either side of the mean, unless only one
    run has that step. Arrays of one shape are averaged. The epoch and any other value are kept where the runs agree.

    Args:
        name: The name of the result.
        summaries: The runs, which are not changed.
    """
    gathered: dict[tuple[str, str, int], list[Any]] = defaultdict(list)
    for summary in check_summaries(summaries, "summaries"):
        for mode, keys in summary.history.items():
            for key, steps in keys.items():
                for step, value in steps.items():
                    gathered[mode, key, step].append(plain(value))
    average = Summary(name)
    for (mode, key, step), values in sorted(gathered.items(), key=lambda item: item[0][2]):
        centres = [value.y if isinstance(value, ValWithError) else value for value in values]
        if len(values) > 1 and key != "epoch" and all(isinstance(value, numbers.Real) for value in centres):
            with np.errstate(invalid="ignore"):
                mean, spread = float(np.mean(centres, dtype=float)), float(np.std(centres, ddof=1, dtype=float))
            average.history[mode][key][step] = ValWithError(mean - spread, mean, mean + spread)
        elif all(_is_array(value) and value.shape == values[0].shape for value in values):
            average.history[mode][key][step] = np.mean(values, axis=0)
        elif len(set(map(repr, values))) == 1:
            average.history[mode][key][step] = values[0]
    return average


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def check_summaries(summaries: Summary | Iterable[Summary], argument: str) -> list[Summary]:
    """The Summaries given for `argument`, as a list of at least one."""
    listed = to_list(summaries)
    if not listed:
        raise ValueError(f"{argument} is empty. Pass at least one Summary, such as the one that `fit` returns.")
    for item in listed:
        if not isinstance(item, Summary):
            raise TypeError(
                f"{argument} takes Summaries, as `fit` returns them, but got a {type(item).__name__}. "
                "`fe.summary.logs.parse_log_file` makes one from a log file."
            )
    return listed


def plain(value: Any) -> Any:
    """A logged value with no tensor in it, and nothing that a later step could overwrite."""
    if type(value) in (list, tuple):
        return type(value)(plain(item) for item in value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) or (hasattr(value, "shape") and framework_name(value)):
        return np.array(to_number(value))[()]
    return value
