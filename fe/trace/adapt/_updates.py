"""Learning rates that follow a model's count of optimizer steps, which only the steps themselves know."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import GraphError
from fe._state.settings import setting_text
from fe.backend._dispatch import to_number
from fe.backend._handle import ModelHandle
from fe.backend._math import get_math
from fe.backend._update import read_slot


def is_torch_schedule(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("optimizer", "step", "state_dict", "load_state_dict"))


class TorchSchedules:
    """torch's own schedulers, one for each optimizer. Each is stepped once after every step of its optimizer."""

    def __init__(self, handle: ModelHandle, schedules: Sequence[Any]) -> None:
        for schedule in schedules:
            if not is_torch_schedule(schedule):
                raise TypeError(f"`lambda optimizer: ...` must return a torch LRScheduler, but returned {schedule!r}.")
            if any(kind.__name__ == "ReduceLROnPlateau" for kind in type(schedule).__mro__):
                raise TypeError("torch's ReduceLROnPlateau needs a result. Use fe.trace.adapt.ReduceLROnPlateau.")
            if not any(schedule.optimizer is optimizer for optimizer in handle.optimizers()):
                raise ValueError(
                    f"This {type(schedule).__name__} was made for an optimizer that model {handle.name!r} does not "
                    "have. Make it with `model.optimizer`, or pass `lambda optimizer: ...`."
                )
        self._handle, self._schedules, self._seen = handle, list(schedules), 0
        self._steps = [0] * len(schedules)
        self._first = copy.deepcopy([(schedule.state_dict(), _groups(schedule)) for schedule in schedules])
        self._mark = setting_text(
            "", [([*s.state_dict().items()], getattr(s, "lr_lambdas", None)) for s in schedules], {}
        )
        self.is_added = False
        """The optimizers have the rates of a saved run that did not have these schedulers."""

    def functions(self) -> list[Any]:
        """The user's, as of a LambdaLR."""
        return [function for schedule in self._schedules for function in getattr(schedule, "lr_lambdas", ())]

    def start(self) -> None:
        """Count from here: steps that were taken while the trace was not active are not its own."""
        if self.is_added:
            self._replay([])
        self._seen = read_slot(self._handle.record.updates)

    def catch_up(self) -> None:
        seen = self._seen
        self.start()
        for at, schedule in enumerate(self._schedules):
            if schedule.optimizer is self._handle.model.current_optimizer:
                self._steps[at] += self._seen - seen
                for _ in range(self._seen - seen):
                    schedule.step()

    def state_dict(self) -> dict[str, Any]:
        states = [schedule.state_dict() for schedule in self._schedules]
        return {"schedules": states, "steps": list(self._steps), "mark": self._mark}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["mark"] != self._mark:  # torch's state holds the arguments, so loading it would undo the script's.
            self._replay(state["steps"])
            return
        self._steps, self.is_added = list(state["steps"]), False
        for schedule, saved in zip(self._schedules, state["schedules"], strict=True):
            schedule.load_state_dict(dict(saved))

    def _replay(self, steps: Sequence[int]) -> None:
        """Take each scheduler from where the script made it through that many steps."""
        self._steps, self.is_added = [*steps, *[0] * len(self._schedules)][: len(self._schedules)], False
        for schedule, (state, groups), count in zip(
            self._schedules, copy.deepcopy(self._first), self._steps, strict=True
        ):
            schedule.load_state_dict(state)
            for group, first in zip(schedule.optimizer.param_groups, groups, strict=False):
                group.update(first)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(count):
                    schedule.step()


def _groups(schedule: Any) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key != "params"} for group in schedule.optimizer.param_groups
    ]


class HostRates:
    """Sets the rate before each step of a call whose steps Python takes one by one."""

    def __init__(self, set_rate: Callable[[], float]) -> None:
        self._set_rate = set_rate
        self._used: list[float] = []

    def plan(self, steps: int) -> None:
        """Prepare for a call of so many steps."""
        self._used = []

    def set_rate(self, position: Any) -> None:
        """Runs at the start of the step with this position in the call."""
        self._used.append(self._set_rate())

    def used(self) -> Sequence[float]:
        """The rate that each step of the call had."""
        return self._used


class TableRates:
    """`HostRates` for a compiled call. Each step looks its rate up in a table, by the updates since the call began.

    Args:
        handle: The model.
        rate_of: The rate of an update, by its number.
        per_step: The most updates in one step.
        size: The most updates in one call.
    """

    def __init__(self, handle: ModelHandle, rate_of: Callable[[int], np.float32], per_step: int, size: int) -> None:
        self.size = size
        self._handle, self._rate_of, self._per_step = handle, rate_of, per_step
        framework = handle.framework
        self._table, self._places = (framework.slot(framework.to_tensor(np.zeros(size, kind))) for kind in ("f4", "i8"))
        self._before = framework.slot(0)
        self._rates: list[np.float32] = []
        self._steps = 0

    def plan(self, steps: int) -> None:
        done = read_slot(self._handle.record.updates)
        self._steps, self._rates = steps, [self._rate_of(done + 1)]
        for update in range(done + 2, done + 2 + (steps - 1) * self._per_step):
            try:
                self._rates.append(self._rate_of(update))
            except (LookupError, ArithmeticError, ValueError):  # It may lie past the run's end. If not, `used` raises.
                break
        self._before.set(done)
        table = np.pad(np.array(self._rates, "f4"), (0, self.size - len(self._rates)), "edge")
        self._table.set(self._handle.framework.to_tensor(table))

    def set_rate(self, position: Any) -> None:
        handle, math = self._handle, get_math(self._handle.framework.name)
        place, places = handle.record.updates.get() - self._before.get(), self._places.get()
        here = math.arange(self.size, places) == math.convert(position, "int64")
        self._places.set(handle.framework.where(here, place, places))
        handle.set_lr(math.take(self._table.get(), handle.framework.where(place < self.size, place, self.size - 1)))

    def used(self) -> Sequence[float]:
        places = to_number(self._places.get())[: self._steps]
        if places.max() >= len(self._rates):
            self._rate_of(read_slot(self._before) + len(self._rates) + 1)
            raise GraphError(
                f"Model {self._handle.name!r} took more optimizer steps than its UpdateOps explain, so its rates could "
                "not be computed ahead. Use steps_per_execution=1."
            )
        return [float(self._rates[place]) for place in places]
