"""Whether a result is better than the best so far."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, GraphError, check_choice, warn
from fe._core.keys import Keys, base_key
from fe._core.part import made_at
from fe._plan.spec import TraceSpec
from fe.backend._dispatch import to_number
from fe.trace.adapt._run import loss_keys, traces_beside
from fe.trace.trace import Trace

_GOES_DOWN = re.compile(
    r"loss(es)?|cost|err(ors?)?|r?mse|ma[p]?e|s?b?ce|entropy|nll|perplexity|ppl|ece|[wc]er|fid|distance|hausdorff"
)
_GOES_UP = re.compile(
    r"acc(uracy)?|dice|f\d|fbeta|m?iou|jaccard|(roc|pr)?auc|auroc|precision|recall|sensitivity|specificity|mcc|kappa"
    r"|m?ap\d*|bleu|rouge|psnr|ssim|r2|reward"
)


def higher_is_better_by_name(key: str) -> bool | None:
    """Which way a key such as "val_accuracy" or "DiceLoss" improves. None if its name does not tell."""
    name = base_key(key)
    words = re.findall(r"[a-z]+\d*", f"{name} {re.sub(r'(?<=[a-z0-9])(?=[A-Z])', ' ', name)}".lower())
    words += [word.rstrip("0123456789") for word in words]
    if any(map(_GOES_DOWN.fullmatch, words)):
        return False
    return True if any(map(_GOES_UP.fullmatch, words)) else None


class Monitor(Trace):
    """A trace that follows one result from epoch to epoch.

    Attributes:
        monitor_op: `monitor_op(a, b)` tells whether `a` is better than `b`.
        best: The best result so far.
        since_best: The number of results since then.
    """

    def __init__(
        self,
        key: str | None,
        direction: str | None,
        arguments: tuple[str, str],
        mode: Keys = "eval",
        model: Any = None,
        baseline: float | None = None,
    ) -> None:
        """`key` None is the only loss of `model`. `arguments` are the subclass's names for `key` and `direction`."""
        if not (key is None or (isinstance(key, str) and key)):
            raise TypeError(f"{arguments[0]} takes one key, such as 'accuracy', but got {key!r}.")
        super().__init__(inputs=key, mode=mode)
        self._asked, self._argument_names, self._owner, self._baseline = key, arguments, model, baseline
        self._direction = check_choice(arguments[1], direction, ("min", "max", None))
        self._face(direction or "min")

    @property
    def _key(self) -> str:
        if not self.inputs:
            self._bind()
        return self.inputs[0]

    def _face(self, direction: str) -> None:
        self._facing = direction
        self.monitor_op: Callable[[Any, Any], Any] = np.greater if direction == "max" else np.less
        self._start_over()

    def _start_over(self) -> None:
        worst = -math.inf if self._facing == "max" else math.inf
        self.best = worst if self._baseline is None else self._baseline
        self.since_best = 0

    def _bind(self) -> None:
        self.inputs = [self._find_key()]
        direction = self._direction or self._find_direction(self.inputs[0])
        if direction != self._facing:
            self._face(direction)

    def _find_key(self) -> str:
        asked = self._asked
        if asked is not None:
            written = (key for trace in traces_beside(self) for key in trace.outputs)
            if base_key(asked) != "loss" or not (losses := loss_keys(self)) or "loss" in (*losses, *written):
                return asked
        losses = loss_keys(self, self._owner) or loss_keys(self)
        if len(losses) != 1:
            found = f"there are several: {', '.join(losses)}" if losses else "there is none"
            raise GraphError(
                f"{type(self).__name__} follows the loss unless told otherwise, but {found}. "
                f"Name a key with {self._argument_names[0]}=...\n{made_at(self)}"
            )
        return losses[0] + (asked or "").removeprefix("loss")

    def _find_direction(self, key: str) -> str:
        opinions = [knows(key) for trace in traces_beside(self) if (knows := trace.__fe_spec__().higher_is_better)]
        opinions += [False if base_key(key) in loss_keys(self) else None, higher_is_better_by_name(key)]
        higher = next((opinion for opinion in opinions if opinion is not None), None)
        if higher is None:
            raise GraphError(
                f"{type(self).__name__} cannot tell which way {key!r} improves. "
                f"Pass {self._argument_names[1]}='min' or 'max'.\n{made_at(self)}"
            )
        return "max" if higher else "min"

    def on_begin(self, data: Data) -> None:
        self._bind()
        system = getattr(self, "system", None)
        if system and hasattr(getattr(system, "pipeline", None), "get_ds_ids"):
            mode, epochs = min(self.mode), range(1, max(system.total_epochs, 1) + 1)
            problem = f"{type(self).__name__} follows {mode} results, but there is no {mode}_data"
            if mode not in system.pipeline.get_modes():
                raise GraphError(f"{problem}. Give the Pipeline some, or leave the trace out.\n{made_at(self)}")
            if not any(system.pipeline.get_ds_ids(epoch, mode) for epoch in epochs):
                warn(f"{problem} in the epochs of this run, so it will do nothing.")

    def _improved(self, data: Data, margin: float = 0.0) -> bool:
        """Count this epoch's result, and tell whether it beats the best by more than `margin`. NaN never does."""
        value = to_number(data[self._key])
        if value.size != 1 or value.dtype.kind not in "biuf":
            raise DataError(
                f"{type(self).__name__} needs one number for each epoch, but {self._key!r} is {value.dtype} of shape "
                f"{value.shape}. Follow a key that holds one, such as a mean over the classes.\n{made_at(self)}"
            )
        result = float(value.item())
        if self.monitor_op(result - margin if self._facing == "max" else result + margin, self.best):
            self.best, self.since_best = result, 0
            return True
        self.since_best += 1
        return False

    def state_dict(self) -> dict[str, Any]:
        # As text, since JSON has no infinity.
        return {"best": repr(float(self.best)), "since_best": self.since_best, "direction": self._facing}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._faces_as(state):
            self.best, self.since_best = float(state["best"]), state["since_best"]

    def _faces_as(self, state: Mapping[str, Any]) -> bool:
        """Whether `state` was saved with the present direction. Format 1 does not tell."""
        return state.get("direction", self._facing) == self._facing

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), fit_only=True, monitors=frozenset(self.inputs), bind=self._bind)
