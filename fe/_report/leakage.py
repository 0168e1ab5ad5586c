"""Find samples and groups that lie in more than one of the train, eval and test data."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import did_you_mean
from fe._report.copies import find_copies
from fe._report.data import Scan
from fe.dataset._classes import group_name
from fe.dataset._composed import describe as file_of

_EXAMPLES = 10


def find_leakage(scans: Sequence[Scan]) -> dict[str, Any]:
    """The `findings` for each two data sets of different modes, and which were `compared` or left `unchecked`.

    `reasons` says why each of the latter was. `images` lists the pairs that were also searched for altered copies.
    """
    found: dict[str, list[Any]] = {name: [] for name in ("findings", "compared", "unchecked", "reasons", "images")}
    for first, second in itertools.combinations(scans, 2):
        if first.entry["mode"] == second.entry["mode"]:
            continue
        labels = [first.entry["label"], second.entry["label"]]
        doubts = [*_doubts(first, second), *_doubts(second, first)]
        findings = [_shared(first, second, key) for key in first.entry["groups"] if key in second.entry["groups"]]
        if first.entry["compared"] == second.entry["compared"]:
            findings.insert(0, _identical(first, second))
        elif first.entry["read"] and second.entry["read"]:
            doubts.append("the models' inputs come from different keys")
        if keys := [key for key in first.sketches if key in second.sketches]:
            # Of an image and its mask, the image tells samples apart.
            key = max(keys, key=lambda key: len({row.tobytes() for row in first.sketches[key][:1000]}))
            findings.append(_similar(first, second, key))
            found["images"].append(labels)
        found["unchecked" if doubts else "compared"].append(labels)
        found["reasons"] += ["; ".join(doubts)] * bool(doubts)
        found["findings"] += [{"between": labels, **finding} for finding in findings if finding["samples"]]
    return found


def check_groups(entries: Sequence[Mapping[str, Any]], groups: Sequence[str]) -> None:
    """Refuse a key of `groups` that one of the data sets lacks, as far as they were read."""
    for key, entry in itertools.product(groups, entries):
        if entry["keys"] and key not in entry["groups"]:
            keys = sorted(entry["keys"].keys() - {key})
            raise ValueError(
                f"group={key!r} must be a key with one number or name for each sample, but the {entry['label']} data "
                f"has no such key, so its groups cannot be compared. The others are {keys}.{did_you_mean(key, keys)}"
            )


def finding_text(finding: Mapping[str, Any]) -> str:
    """One finding, as a sentence."""
    (first, second), count, keys = finding["between"], finding["samples"], ", ".join(map(repr, finding["keys"]))
    samples = f"{count:,} sample{'s' * (count > 1)} of {second}"
    if finding["kind"] == "identical":
        what = f"{samples} {'have' if count > 1 else 'has'} the same {keys} as one of {first}"
    elif finding["kind"] == "similar":
        what = f"{samples} {'look' if count > 1 else 'looks'} in {keys} like a copy of one of {first}"
        what += ", perhaps resized or re-encoded"
    else:
        what = f"{first} and {second} share {finding['values']:,} value{'s' * (finding['values'] > 1)} of {keys}"
        what += f", in {samples}"
    return f"{what}: {'; '.join(finding['examples'][:3])}{'; …' * (len(finding['examples']) > 3)}."


def _doubts(scan: Scan, other: Scan) -> list[str]:
    """What keeps the comparison of `scan` with the `other` from being whole."""
    entry, label = scan.entry, scan.entry["label"]
    if not entry["read"]:
        return [f"the {label} data was not read"]
    doubts = [f"in the {label} data, {doubt}" for key, doubt in scan.doubts.items() if key in entry["compared"]]
    if entry["read"] != entry["size"]:
        doubts.append(f"only {entry['read']:,} of {entry['size']:,} {label} samples were read")
    for key in sorted(other.entry["keys"].keys() & entry["compared"]):
        if entry["keys"][key]["paths"] and not other.entry["keys"][key]["paths"]:
            doubts.append(f"{key!r} leads to files in the {label} data, but not in the other")
    for key in other.entry["groups"]:
        if key not in entry["groups"]:
            doubts.append(f"the {label} data lacks the group key {key!r}")
        elif count := sum(not group_name(value) for value in scan.singles[key]):
            doubts.append(f"{key!r} is missing from {count:,} of the {label} samples")
    return doubts


def _similar(first: Scan, second: Scan, key: str) -> dict[str, Any]:
    originals = find_copies(first.sketches[key], second.sketches[key])
    places = np.flatnonzero((originals >= 0) & ~np.isin(second.identities, first.identities))
    examples = [f"{_name(second, place)} ~ {_name(first, originals[place])}" for place in places[:_EXAMPLES]]
    return {"kind": "similar", "keys": [key], "samples": len(places), "examples": examples}


def _identical(first: Scan, second: Scan) -> dict[str, Any]:
    places = np.flatnonzero(np.isin(second.identities, first.identities))
    examples = [
        f"{_name(second, place)} = {_name(first, np.argmax(first.identities == second.identities[place]))}"
        for place in places[:_EXAMPLES]
    ]
    return {"kind": "identical", "keys": first.entry["compared"], "samples": len(places), "examples": examples}


def _shared(first: Scan, second: Scan, key: str) -> dict[str, Any]:
    ours, theirs = ([group_name(value) for value in scan.singles[key]] for scan in (first, second))
    shared = (set(ours) & set(theirs)) - {""}
    return {
        "kind": "group",
        "keys": [key],
        "samples": sum(value in shared for value in theirs),
        "values": len(shared),
        "examples": sorted(shared)[:_EXAMPLES],
    }


def _name(scan: Scan, place: Any) -> str:
    index = int(scan.rows[place])
    file = file_of(scan.dataset, index)
    return f"{scan.entry['label']}[{index}]" + f" ({file})" * bool(file)
