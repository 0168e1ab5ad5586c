"""A requirement on a model."""

import inspect
import itertools
import numbers
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_choice, check_count
from fe._core.hiding import hide_source
from fe._core.keys import Keys, parse_keys, unique
from fe._core.part import Described
from fe._state.describe import describe, describe_each
from fe.backend._dispatch import to_number


class TestCase(Described):
    """One requirement that a `TestReport` checks.

    Args:
        description: The requirement, in words.
        criteria: A function whose parameters are named after keys. Those with a default are not keys. If `aggregate`,
            it gets the test's results, such as `lambda accuracy: accuracy > 0.9`, and returns whether they pass; of an
            array, all must. Otherwise it gets each batch as NumPy arrays, and returns a bool for each sample.
        aggregate: Whether the case is about the whole test, or about each sample.
        fail_threshold: How many samples may fail before a per-sample case does. Below 1, it is a share of the samples.
        by: Keys, such as "site", each of whose values makes a subgroup that must pass too. "ds_id" is the data set's
            name. None takes the report's `by`, and () means no subgroups.
        on_interval: The criteria must also hold at both bounds of each result's confidence interval, so that
            `sensitivity > 0.9` asks that of the lower one. A result that has no interval then fails.
    """

    __test__ = False  # For pytest, which would take this for a class of tests.

    def __init__(
        self,
        description: str,
        criteria: Callable[..., Any],
        aggregate: bool = True,
        fail_threshold: float = 0,
        *,
        by: Keys = None,
        on_interval: bool = False,
    ) -> None:
        if not (isinstance(description, str) and description.strip()):
            raise TypeError(f"description takes the requirement in words, but got {description!r}.")
        example = "as in `lambda accuracy: accuracy > 0.9`"
        if not callable(criteria):
            raise TypeError(f"criteria must be a function, {example}, but got {criteria!r}.")
        self._taken = [
            parameter
            for parameter in inspect.signature(criteria).parameters.values()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        if not self._taken:
            raise TypeError(f"criteria must name the keys that it reads in parameters without a default, {example}.")
        if not (isinstance(fail_threshold, numbers.Real) and 0 < float(fail_threshold) < 1):
            fail_threshold = check_count("fail_threshold, unless it is a share below 1,", fail_threshold, minimum=0)
        if aggregate and fail_threshold:
            raise ValueError("fail_threshold counts samples, so it needs aggregate=False.")
        if check_choice("on_interval", on_interval, (True, False)) and not aggregate:
            raise ValueError("on_interval is about the intervals of the test's results, so it needs aggregate=True.")
        self.on_interval = on_interval
        self.description, self.criteria, self.aggregate = description, criteria, bool(aggregate)
        self.fail_threshold = fail_threshold
        self._keys = [parameter.name for parameter in self._taken]
        self.by = None if by is None else unique(parse_keys(by, "by"))

    def _judge(self, values: Mapping[str, Any]) -> np.ndarray:
        """What `criteria` says of `values`, as booleans."""
        named = {item.name: values[item.name] for item in self._taken if item.kind is item.KEYWORD_ONLY}
        try:
            verdict = self.criteria(*(values[key] for key in self._keys if key not in named), **named)
        except Exception as error:
            error.add_note(f"Raised by the criteria of {self._label()}")
            raise
        array = to_number(verdict)
        if array.dtype != bool or not array.size:
            found = f"{array.dtype} of shape {array.shape}" if array.ndim else repr(verdict)
            raise DataError(f"The criteria must give True or False, but gave {found}. Compare it, in {self._label()}")
        return array

    def _holds_within(self, bounds: Mapping[str, Sequence[Any]]) -> bool:
        """Whether `criteria` holds for every choice of one bound for each key."""
        corners = (dict(zip(bounds, corner, strict=True)) for corner in itertools.product(*bounds.values()))
        return all(self._judge(corner).all() for corner in corners)

    def _judge_samples(self, values: Mapping[str, Any], size: int) -> np.ndarray:
        """Whether each of the batch's `size` samples passes."""
        verdict = self._judge(values)
        if verdict.size != size or verdict.shape[:1] != (size,):
            shapes = {key: getattr(values[key], "shape", "ragged") for key in self._keys}
            raise DataError(
                f"The criteria must give one bool for each of the batch's {size} samples, but gave the shape "
                f"{verdict.shape} for {shapes}. Reduce the other axes, and mind that (N,) against (N, 1) gives (N, N), "
                f"in {self._label()}"
            )
        return verdict.reshape(size)

    def _allows(self, failures: int, samples: int) -> bool:
        """Whether a per-sample case passes with so many failures."""
        return (failures / samples if 0 < self.fail_threshold < 1 else failures) <= self.fail_threshold

    def _source(self) -> str:
        """The criteria as an auditor needs them: with the numbers that they close over, and their defaults."""
        parameters = inspect.signature(self.criteria).parameters.values()
        defaults = describe_each({item.name: item.default for item in parameters if item.default is not item.empty})
        text = describe(self.criteria) + f" [with {', '.join(map('='.join, defaults.items()))}]" * bool(defaults)
        if inspect.isfunction(self.criteria) and self.criteria.__name__ != "<lambda>":
            with suppress(OSError):
                text += "\n" + hide_source(textwrap.dedent(inspect.getsource(self.criteria)).rstrip())
        return text

    def _label(self) -> str:
        return f"the TestCase {self.description!r}, made at {self.__fe_origin__}"
