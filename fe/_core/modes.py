"""When a part is active: in which modes, and on which data sets."""

from collections.abc import Set
from typing import NamedTuple

from fe._core.errors import check_choice
from fe._core.keys import Keys, parse_keys

MODES = ("train", "eval", "test", "infer")


class Phase(NamedTuple):
    """One pass over one data set. Ops resolve to a plan for each. The ds_id of an unnamed data set is empty."""

    mode: str
    epoch: int = 1
    ds_id: str = ""

    def __str__(self) -> str:
        return f"{self.mode} mode, epoch {self.epoch}" + (f", ds_id {self.ds_id!r}" if self.ds_id else "")


def parse_ds_ids(ds_id: Keys, argument: str = "ds_id") -> set[str]:
    """The names given, all plain or all negated with `!`. Empty means every one."""
    names = set(parse_keys(ds_id, argument))
    if len({name.startswith("!") for name in names}) > 1:
        raise ValueError(
            f"{argument} mixes plain and negated names: {sorted(names)}. List the ones to use or the ones to leave out."
        )
    return names


def parse_modes(mode: Keys) -> set[str]:
    """The modes given, with `!train` spelt out as the other three. Empty means every mode."""
    names = parse_ds_ids(mode, "mode")
    plain = {check_choice("mode", name.removeprefix("!"), MODES) for name in names}
    if plain == names:
        return plain
    if len(plain) == len(MODES):
        raise ValueError("mode leaves out every mode, so this would never run. Remove it, or allow a mode.")
    return set(MODES) - plain


def selects(names: Set[str], name: str) -> bool:
    """Whether a filter from `parse_modes` or `parse_ds_ids` lets `name` through."""
    if not names or name in names:
        return True
    return next(iter(names)).startswith("!") and f"!{name}" not in names
