"""What a run is, and which of its parts are those of another run."""

import collections
import dataclasses
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

ABSENT, VARIES = "absent", "varies"
"""The second stands for a fact that is drawn at random, and so tells nothing."""
STRUCTURE = ("framework", "weight ")
"""How the names of those settings of a model begin without which its saved weights do not fit."""


@dataclass
class Entry:
    """One model, op or trace, as text.

    Attributes:
        kind: Its class.
        settings: Its arguments, and a model's layers and optimizers.
        role: What it works on: its keys, modes and models.
        label: What changes no number, but tells it from its like: the paths that it was given, or a model's name.
        start: Its attributes at the start of the run, which show whether the run has changed them.
    """

    kind: str
    settings: dict[str, str]
    role: str = ""
    label: str = ""
    start: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.kind} on {self.role}" if self.role else self.kind


Entries = dict[str, Entry]


@dataclass
class Identity:
    """All that decides a run's numbers. It leaves out paths, logging, the run's length and the number of workers.

    Attributes:
        seed: That of `enable_deterministic`, if any.
        data: Facts about the train and eval data, each under a name for people.
        models: By number, such as "model 1". An op's settings refer to one as `<model 1>`.
        ops: By place, such as "network op 2". Slicers and schedulers are among them.
        traces: By place. They may come and go, so they serve only to hand each its own state.
    """

    seed: int | None
    data: dict[str, str]
    models: Entries
    ops: Entries
    traces: Entries

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Identity":
        groups = (
            {name: Entry(**entry) for name, entry in stored[group].items()} for group in ("models", "ops", "traces")
        )
        return cls(stored["seed"], stored["data"], *groups)

    def entries(self) -> Entries:
        return {**self.models, **self.ops, **self.traces}

    def rewind(self, begun: "Identity", left: "Identity") -> None:
        """Undo what an earlier run of the same objects did to their settings, such as lowering the rate.

        Args:
            begun: That run's identity.
            left: What its parts looked like when it ended.
        """
        first, last = begun.entries(), left.entries()
        for name, entry in self.entries().items():
            if name in first and name in last and entry == last[name]:
                entry.settings, entry.start = dict(first[name].settings), dict(first[name].start)
            elif name in first and name in last:
                for key, text in entry.settings.items():
                    if text == last[name].settings.get(key) and key in first[name].settings:
                        entry.settings[key] = first[name].settings[key]


class Change(NamedTuple):
    """One way in which a run differs from the saved one."""

    what: str
    saved: str
    current: str


@dataclass
class Comparison:
    """How the current run relates to a saved one.

    Attributes:
        names: For each saved part that is still there, the name that it has now.
        changed: By that name, the settings of a part that differ.
        changes: The differences that bear on the numbers.
        data_changed: The seed or the data is among them.
        misfits: Those of them that cannot be accepted.
    """

    names: dict[str, str] = field(default_factory=dict)
    changed: dict[str, list[str]] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    data_changed: bool = False
    misfits: list[Change] = field(default_factory=list)


def compare(saved: Identity, current: Identity) -> Comparison:
    """Find each saved part among the current ones, and list what differs. A script with no seed has the saved one."""
    found = Comparison()
    if current.seed is not None and current.seed != saved.seed:
        found.changes.append(Change("seed", str(saved.seed), str(current.seed)))
    found.changes += differences(saved.data, current.data)
    found.data_changed = bool(found.changes)

    models = _match(saved.models, current.models, [lambda e: e.label or None, lambda e: e.role], lambda e: "")
    for before, now, counts in (
        (saved.models, current.models, True),
        (_renamed(saved.ops, models), current.ops, True),
        (_renamed(saved.traces, models), current.traces, False),
    ):
        names = models if now is current.models else _match_parts(before, now)
        found.names |= names
        for old, new in names.items():
            changes = _changed_settings(before[old], now[new], is_model=now is current.models)
            found.changed[new] = [change.what for change in changes]
            title = new if now is current.models else f"{now[new].kind} ({new})"
            if now is current.ops and old != new:  # The place seeds an op's draws.
                changes.append(Change("place", old, new))
            rows = [change._replace(what=f"{title}: {change.what}") for change in changes]
            found.changes += rows if counts else []
            if now is current.models:
                found.misfits += [row for row, c in zip(rows, changes, strict=True) if c.what.startswith(STRUCTURE)]
        if counts:
            gone = {name: str(entry) for name, entry in before.items() if name not in names}
            come = {name: str(entry) for name, entry in now.items() if name not in names.values()}
            found.changes += [Change(name, gone.get(name, ABSENT), come.get(name, ABSENT)) for name in gone | come]
    return found


def differences(saved: Mapping[str, str], current: Mapping[str, str]) -> list[Change]:
    """The facts that differ."""
    rows = (Change(name, saved.get(name, ABSENT), current.get(name, ABSENT)) for name in {**saved, **current})
    return [row for row in rows if row.saved != row.current and VARIES not in row[1:]]


def _changed_settings(saved: Entry, current: Entry, is_model: bool) -> list[Change]:
    """A setting that only one side has comes from another release of a library, unless it is a weight."""
    changes = differences(saved.settings, current.settings)
    return [row for row in changes if ABSENT not in row[1:] or (is_model and row.what.startswith(STRUCTURE))]


Mark = Callable[[Entry], Hashable]


def _match_parts(saved: Entries, current: Entries) -> dict[str, str]:
    def whole(entry: Entry) -> Hashable:
        return entry.kind, entry.role, *entry.settings.items()

    names = _match(saved, current, [lambda e: (whole(e), e.label), whole], lambda e: (e.kind, e.role))
    for name in (saved.keys() - names.keys()) & (current.keys() - set(names.values())):
        # Among several of a kind, an op that has kept its place is the same op. A trace's place says nothing.
        if not name.startswith("trace") and (saved[name].kind, saved[name].role) == (
            current[name].kind,
            current[name].role,
        ):
            names[name] = name
    return names


def _match(saved: Entries, current: Entries, marks: Sequence[Mark], last_resort: Mark) -> dict[str, str]:
    """Pair the entries that have the same mark, trying one mark after another. Equal ones are paired in order.

    By `last_resort`, an entry is paired only if it is the only one with that mark on each side.
    """
    names: dict[str, str] = {}
    for mark in (*marks, last_resort):
        before, now = _grouped(saved, mark), _grouped(current, mark)
        for key in before.keys() & now.keys() - {None}:
            if mark is not last_resort or len(before[key]) == len(now[key]) == 1:
                olds = [name for name in before[key] if name not in names]
                news = [name for name in now[key] if name not in names.values()]
                if len(olds) == len(news) == 1 or all(
                    saved[old].role == current[new].role for old in olds for new in news
                ):
                    names.update(zip(olds, news, strict=False))
    return {name: names[name] for name in saved if name in names}


def _grouped(entries: Entries, mark: Mark) -> dict[Hashable, list[str]]:
    groups = collections.defaultdict(list)
    for name, entry in entries.items():
        groups[mark(entry)].append(name)
    return groups


def _renamed(entries: Entries, models: Mapping[str, str]) -> Entries:
    """`entries`, with each reference to a model under the number that it has now."""

    def rename(text: str) -> str:
        return re.sub(r"<(model \d+)>", lambda found: f"<{models.get(found[1], 'a model that is gone')}>", text)

    return {
        name: dataclasses.replace(
            entry, settings={key: rename(text) for key, text in entry.settings.items()}, role=rename(entry.role)
        )
        for name, entry in entries.items()
    }
