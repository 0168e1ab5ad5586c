"""Fit a saved snapshot to the run that goes on from it."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fe._core.errors import CheckpointError
from fe._state.identity import Change, Comparison, Entry, Identity
from fe._state.settings import setting_text
from fe._state.snapshot import Snapshot, State

_MOST_SHOWN = 16
_SOURCE = re.compile(r"(train|eval|test) data\b.*", re.DOTALL)
_OWN_NAME = re.compile(rf"generators|progress|pipeline|compiled|{_SOURCE.pattern}", re.DOTALL)
"""The parts that are known by their names alone."""
_RATE = re.compile(r"optimizer( \d+)?: (lr|learning_rate)( of group \d+)?")


def refusal(changes: Sequence[Change], source: str, acceptable: bool) -> CheckpointError:
    """The error for a checkpoint of another run, with saved beside current."""
    rows = [("", "saved", "current"), *changes[:_MOST_SHOWN]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(itertools.starmap(str.ljust, zip(row, widths, strict=True))).rstrip() for row in rows]
    lines += [f"and {len(changes) - _MOST_SHOWN} more"] * (len(changes) > _MOST_SHOWN)
    accept = " To go on with the script's values, pass RestoreWizard(..., accept_changes=True)." * acceptable
    return CheckpointError(
        "\n  ".join([f"The checkpoint {source} is of another run than this script describes.", *lines])
        + f"\nUndo the change, or give RestoreWizard a new directory to train from the start.{accept}"
    )


def adapt(snapshot: Snapshot, saved: Identity, current: Identity, comparison: Comparison) -> Snapshot:
    """`snapshot` under the names that its parts have now, without whatever would undo a change in the script."""
    entries, names = saved.entries(), comparison.names

    def fit(states: Mapping[str, State]) -> dict[str, State]:
        fitted = {name: state for name, state in states.items() if _OWN_NAME.fullmatch(name)}
        for old, new in names.items():
            if old in states:
                changed = comparison.changed[new]
                is_model = old in saved.models
                fitted[new] = (_model if is_model else _part)(states[old], entries[old], changed)
                if is_model and traces_on(saved, old, "LRScheduler") and not traces_on(current, new, "LRScheduler"):
                    fitted[new]["kept"] += filter(_RATE.fullmatch, current.models[new].settings)
        return fitted

    shared, ranks = fit(snapshot.shared), [fit(own) for own in snapshot.ranks]
    for own in ranks:
        generators = own["generators"] = dict(own["generators"])
        for state in filter(None, (generators, generators["aside"])):
            kept = [
                name for name in state["layers"] if name in names and "layers" not in comparison.changed[names[name]]
            ]
            state["layers"] = {names[name]: state["layers"][name] for name in kept}
        if generators["aside"] and saved.ops != current.ops:
            generators["aside"]["ops"] = []
        if current.seed not in (None, saved.seed):
            del own["generators"]
    if comparison.changes:  # What kept a step from being compiled may be gone.
        shared.pop("compiled", None)
    if comparison.data_changed:
        shared = {name: state for name, state in shared.items() if not _SOURCE.fullmatch(name)}
        if current.seed not in (None, saved.seed):
            shared["pipeline"] = {**shared["pipeline"], "seed": current.seed}
    return Snapshot(shared, ranks, snapshot.history)


def traces_on(identity: Identity, model: str, kind: str) -> list[str]:
    """The places of the traces of the class `kind` that work on `model`."""
    found = identity.traces.items()
    return [place for place, entry in found if entry.kind == kind and f"<{model}>" in entry.settings.values()]


def _part(state: State, saved: Entry, changed: Sequence[str]) -> State:
    """Once its arguments have changed, a part gets back only those attributes that the run had changed."""
    if not (changed and state.get("attributes")):
        return state
    values = _moved(state["attributes"]["values"], saved.start, "")
    values = {name: value for name, value in values.items() if name not in changed}
    return {**state, "attributes": {**state["attributes"], "values": values}}


def _model(state: State, saved: Entry, changed: Sequence[str]) -> State:
    flags = zip(state["trainable"], saved.start["trainable"], strict=False)
    attributes = {
        at: {
            name: value
            for name, value in (_moved(values, saved.start, f"{at}.") if changed else values).items()
            if not any(setting.endswith(f"(layer {at}).{name}") for setting in changed)
        }
        for at, values in state["attributes"].items()
    }
    other_layers, other_optimizers = (
        "layers" in changed,
        any(re.fullmatch(r"optimizer( \d+)?( layout)?", c) for c in changed),
    )
    return {
        **state,
        **({"optimizers": [], "optimizer_mode": None} if other_optimizers else {}),
        "kept": list(changed),
        "trainable": None if other_layers else [None if flag == (first == "1") else flag for flag, first in flags],
        "attributes": {} if other_layers else attributes,
    }


def _moved(values: Mapping[str, Any], start: Mapping[str, str], prefix: str) -> dict[str, Any]:
    """Those of `values` that are not what they were at the start of the run."""
    return {name: value for name, value in values.items() if setting_text(name, value, {}) != start.get(prefix + name)}
