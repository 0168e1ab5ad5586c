"""How far a run has come."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fe._plan.run import Stage


class Cursor(NamedTuple):
    """The place in a pass: after `batch` batches of the data set `ds_id`, where its loader had the state `loader`."""

    ds_id: str
    batch: int = 0
    loader: dict[str, Any] | None = None


@dataclass
class Progress:
    """Only the loop writes it. Traces read it through `System`.

    Attributes:
        step: The train steps taken, the present one included.
        epoch: The epoch, from 1.
        data_pass: The pass over the training data, from 1. It equals `epoch`, except under `eval_every`.
        steps_before: The train steps taken before `epoch`.
        stage: The part of `epoch` that the run has reached.
        cursors: By mode, the place in the pass that is under way, if one is.
        ending: The run is ending where a longer one would have gone on, so what it does now is no part of that one.
        mode: The mode of the present event.
        ds_id: The data set of the present batch.
        batch: Its number in this pass over that data set, from 1.
    """

    step: int = 0
    epoch: int = 0
    data_pass: int = 0
    steps_before: int = 0
    stage: Stage = Stage.EVALUATED
    cursors: dict[str, Cursor] = field(default_factory=dict)
    ending: bool = False
    mode: str = "train"
    ds_id: str = ""
    batch: int = 0

    def state_dict(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in ("step", "epoch", "data_pass", "steps_before", "ending")}
        return {**counts, "stage": self.stage.value, "cursors": {mode: [*at] for mode, at in self.cursors.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        cursors = {mode: Cursor(*at) for mode, at in state["cursors"].items()}
        vars(self).update(state, stage=Stage(state["stage"]), cursors=cursors)
