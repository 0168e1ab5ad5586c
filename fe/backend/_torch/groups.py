"""The rates of an optimizer's parameter groups, which keep their ratios when one number sets them all.

A group's first value of a setting is stored in the group itself, so it goes wherever the optimizer's state goes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

Group = dict[str, Any]

START = {"lr": "fe_start_lr", "weight_decay": "fe_start_weight_decay"}
"""The key of each setting's first value."""


def start_of(group: Group, name: str = "lr") -> float:
    """A group's first value of a setting. torch's schedulers keep that of the rate as `initial_lr`."""
    return float(next((group[key] for key in (START[name], f"initial_{name}", name) if key in group), 0.0))


def leader(groups: Sequence[Group], name: str = "lr") -> Group:
    """The group that started highest."""
    return groups[0] if len(groups) == 1 else max(groups, key=lambda group: start_of(group, name))


def scale_to(groups: Sequence[Group], name: str, value: float) -> None:
    """Give the leader `value`, and the others their present share of it. After a 0, that is their first share."""
    for group in groups:
        if START[name] not in group:
            group[START[name]] = start_of(group, name)
    if len(groups) == 1:
        return put(groups[0], name, value)
    lead = leader(groups, name)
    top, now = lead[START[name]], float(lead.get(name, 0.0))
    shares = []
    for group in groups:
        first = group[START[name]] / top if top else 1.0
        present = float(group.get(name, 0.0)) / now if now else first
        shares.append(first if math.isclose(first, present, rel_tol=1e-5) else present)  # Rounding must not add up.
    for group, share in zip(groups, shares, strict=True):
        put(group, name, value * share)


def join_schedule(groups: Sequence[Group]) -> None:
    """Scale the groups that were added since the rate was last set, as if they had been there from the start."""
    old = [group for group in groups if START["lr"] in group]
    if 0 < len(old) < len(groups) and start_of(lead := leader(old)):
        for group in groups:
            if START["lr"] not in group:
                group[START["lr"]] = start_of(group)
                put(group, "lr", start_of(group) * float(lead["lr"]) / start_of(lead))


def state_with_starts(optimizer: Any) -> dict[str, Any]:
    """The optimizer's state, in which each of several groups has its first rate."""
    state = optimizer.state_dict()
    if len(saved := state.get("param_groups", ())) < 2:
        return state
    # None stands for a rate that fe has never set.
    groups = [group if START["lr"] in group else {**group, START["lr"]: None} for group in saved]
    return {**state, "param_groups": groups}


def load_state(optimizer: Any, state: Any) -> None:
    """Load what `state_with_starts` or torch returned. Format 1 gave all groups one rate, and gets the ratios back."""
    starts = [start_of(group) for group in optimizer.param_groups] if len(optimizer.param_groups) > 1 else []
    optimizer.load_state_dict(state)
    groups = optimizer.param_groups
    levelled = len(set(starts)) > 1 and len({float(group["lr"]) for group in groups}) == 1
    if levelled and not any(START["lr"] in group for group in groups):
        rate = float(groups[0]["lr"])
        for group, start in zip(groups, starts, strict=True):
            group[START["lr"]] = start
            put(group, "lr", rate * start / max(starts))
    for group in groups:
        if group.get(START["lr"], 0.0) is None:
            del group[START["lr"]]


def put(group: Group, name: str, value: Any) -> None:
    """Set one setting. A tensor is filled, since a compiled or captured step may hold it."""
    if isinstance(group.get(name), torch.Tensor):
        group[name].fill_(value)
    else:
        group[name] = value


def settings_of(group: Group) -> dict[str, Any]:
    """The settings that bear on a group's numbers. Which kernel computes them, and fe's own notes, do not."""
    left_out = ("params", "param_names", "fused", "foreach", "capturable", "initial_lr", *START.values())
    return {key: float(value) if key == "lr" else value for key, value in group.items() if key not in left_out}


def start_anew(group: Group, name: str, value: Any) -> None:
    """Give a setting another value, as if that had been its first."""
    put(group, name, value)
    for key in group.keys() & {START.get(name), f"initial_{name}"}:
        group[key] = value
