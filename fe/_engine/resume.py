"""Decide whether a checkpoint is of this run, and what the run takes from it."""

from dataclasses import dataclass, field
from typing import Any

from fe._core.files import Location
from fe._core.seeds import get_seed
from fe._engine.bases import Bases
from fe._engine.format1 import migrate
from fe._engine.identify import data_facts, identify
from fe._engine.parts import PROGRESS, RunParts
from fe._state.adapt import adapt, refusal, traces_on
from fe._state.identity import Change, Identity, compare
from fe._state.snapshot import Snapshot, State, restore
from fe._state.store import Checkpoint
from fe.dataset._lineage import recall_indexes
from fe.summary import System

_EARLIER: dict[Location, tuple[Identity, Identity]] = {}
"""By directory, the identity of this process's latest run there, and what its parts looked like when it ended."""


@dataclass
class Resume:
    """What a run goes on from.

    Attributes:
        snapshot: The saved state, under the names that the parts have now.
        changes: How the run differs from the saved one.
        first_weights: By model, the mark of the weights that the saved run began with.
        final: The models as `fit` left them, where a trace changed them after the checkpoint.
        averages: By model, the state of an EMA that the script has dropped while the model held its average.
    """

    snapshot: Snapshot
    identity: Identity
    changes: list[Change] = field(default_factory=list)
    first_weights: dict[str, str] = field(default_factory=dict)
    final: dict[str, Any] = field(default_factory=dict)
    averages: dict[str, State] = field(default_factory=dict)


def plan_resume(
    system: System, parts: RunParts, checkpoint: Checkpoint, directory: Location, bases: Bases | None = None
) -> Resume:
    """Compare the run with `checkpoint`. One whose weights do not fit the models is refused."""
    if checkpoint.format > 1:
        for name, entry in parts.sources.items():
            recall_indexes(entry.given, checkpoint.snapshot.shared.get(name))
    current = identify(system, parts)
    if directory in _EARLIER:
        current.rewind(*_EARLIER[directory])
    if checkpoint.format == 1:
        snapshot = migrate(checkpoint.about, checkpoint.path, system, parts)
        _adopt_splits(system, parts, snapshot, current)
        return Resume(snapshot, current)
    saved = Identity.from_dict(checkpoint.about["identity"])
    if get_seed() is None and saved.seed is not None:
        current.seed = saved.seed
        if saved.data != current.data:
            _adopt_splits(system, parts, checkpoint.snapshot, current)
    comparison = compare(saved, current)
    if comparison.misfits:
        raise refusal(comparison.misfits, checkpoint.path, acceptable=False)
    snapshot = adapt(checkpoint.snapshot, saved, current, comparison)
    if comparison.data_changed:  # A place in other data means nothing, so the pass starts again.
        place = snapshot.shared[PROGRESS]
        firsts = {
            mode: list(system.pipeline.runtime.sources(mode, place["data_pass"]))[:1] for mode in place["cursors"]
        }
        cursors = {mode: [ds_id, 0, None] for mode, names in firsts.items() for ds_id in names}
        snapshot.shared[PROGRESS] = {**place, "cursors": cursors}
    resume = Resume(snapshot, current, comparison.changes)
    for old, new in comparison.names.items():
        if old in saved.models and "weights" in saved.models[old].start:
            resume.first_weights[new] = current.models[new].start["weights"] = saved.models[old].start["weights"]
        if old in (checkpoint.final or {}):
            resume.final[new] = (checkpoint.final or {})[old]
        for trace in set(traces_on(saved, old, "EMA")) - comparison.names.keys():
            states = {**checkpoint.snapshot.shared, **checkpoint.snapshot.ranks[0]}
            if (state := states[trace]["state"])["raw"] is not None:
                resume.averages[new] = state
    bases = bases or Bases(directory, parts.models)
    for name in parts.models:
        resume.changes += bases.put_back(name, snapshot.shared.get(name, {}).get("model"))
        bases.put_back(name, resume.final.get(name))
    return resume


def _adopt_splits(system: System, parts: RunParts, snapshot: Snapshot, current: Identity) -> None:
    """Give the data sets the rows that the saved run's seed chose, where they can take them."""
    for name, part in parts.data().items():
        if name in parts.sources and not parts.sources[name].stream:
            try:
                restore({name: part}, snapshot.shared)
            except ValueError:  # It is other data, as the comparison will show.
                continue
    current.data = data_facts(system, parts.sources)


def remember(directory: Location, system: System, parts: RunParts, identity: Identity) -> None:
    """Note what a run did to its parts' settings, so that running the same objects again counts as no change."""
    _EARLIER[directory] = identity, identify(system, parts, data=False)
