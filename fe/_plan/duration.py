"""How long a training lasts, and where its epochs end."""

import datetime
import re
from dataclasses import dataclass
from typing import NamedTuple

from fe._core.errors import check_count, check_number

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(d|h|m(?:in)?|s)\s*")


class PassLength(NamedTuple):
    """The exact and the greatest number of batches that one pass takes of each data set."""

    steps: int | None = None
    max_steps: int | None = None

    @classmethod
    def of(cls, mode: str, steps: int | None, max_steps: int | None) -> "PassLength":
        name = f"{mode}_steps_per_epoch"
        return cls(_count(name, steps), _count(f"max_{name}", max_steps))


@dataclass(frozen=True)
class Duration:
    """The training is a series of passes over the data, and ends at the first of its limits.

    An epoch, as traces see it, is one pass. With `eval_every` it is that many steps instead, which changes nothing
    about the passes.

    Attributes:
        passes: The Estimator's `epochs`.
        steps: The most train steps.
        seconds: The most time that one call of `fit` trains for.
    """

    passes: int | None
    steps: int | None = None
    seconds: float | None = None
    eval_every: int | None = None
    train: PassLength = PassLength()
    eval: PassLength = PassLength()

    @classmethod
    def of(
        cls,
        epochs: int | None,
        steps: int | None,
        max_time: str | float | datetime.timedelta | None,
        eval_every: int | None,
        *lengths: PassLength,
    ) -> "Duration":
        """The duration that the Estimator's arguments of these names ask for."""
        if epochs is None and steps is None and max_time is None:
            raise TypeError("An Estimator needs to know how long to train: give it epochs, steps or max_time.")
        seconds = None if max_time is None else as_seconds("max_time", max_time)
        return cls(
            _count("epochs", epochs, 0), _count("steps", steps), seconds, _count("eval_every", eval_every), *lengths
        )

    @property
    def by_steps(self) -> bool:
        """Whether anything but the number of passes decides how many epochs there are."""
        return self.passes is None or self.steps is not None or self.eval_every is not None

    def length(self, mode: str) -> PassLength:
        """That of a pass in `mode`. A test reads all its data."""
        return {"train": self.train, "eval": self.eval}.get(mode, PassLength())

    def steps_left(self, done: int) -> int | None:
        """The most train steps that the present epoch may take after `done`, if it has any left to take."""
        limits = [] if self.steps is None else [max(self.steps - done, 0)]
        if self.eval_every:
            limits.append(self.eval_every - done % self.eval_every)
        return min(limits, default=None)


def _count(name: str, value: int | None, minimum: int = 1) -> int | None:
    return None if value is None else check_count(name, value, minimum)


def as_seconds(name: str, span: str | float | datetime.timedelta) -> float:
    """The argument `name`, which is a span of time, in seconds."""
    if isinstance(span, datetime.timedelta):
        span = span.total_seconds()
    elif isinstance(span, str):
        if _AMOUNT.sub("", span) or not span:
            raise ValueError(
                f"{name} is text such as '2h', '1h30m' or '45s', a timedelta, or seconds, but got {span!r}."
            )
        span = sum(float(amount) * _SECONDS[unit[0]] for amount, unit in _AMOUNT.findall(span))
    return check_number(name, span, above=0)
