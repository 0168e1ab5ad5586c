"""How often a trace acts."""

import re
from typing import Any, NamedTuple


class Every(NamedTuple):
    """A frequency, in train steps or in epochs. Both are 0 for never."""

    steps: int = 0
    epochs: int = 0

    @classmethod
    def parse(cls, value: int | str | None, argument: str) -> "Every":
        text = {"step": "1s", "batch": "1s", "epoch": "1e"}.get(str(value), "0" if value is None else str(value))
        if not (match := re.fullmatch(r"(\d+)([se]?)", text)):
            raise ValueError(
                f"{argument} takes a number of steps such as 100 or '100s', a number of epochs such as '2e', "
                f"'step', 'epoch' or None, but got {value!r}."
            )
        return cls(epochs=int(match[1])) if match[2] == "e" else cls(steps=int(match[1]))

    def at_step(self, system: Any) -> bool:
        return self.steps > 0 and system.global_step % self.steps == 0 and system.mode == "train"

    def at_epoch(self, system: Any) -> bool:
        return self.epochs > 0 and system.epoch_idx % self.epochs == 0
