"""Find samples and groups that lie in more than one of the train, eval and test data."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe._report.data import Scan
from fe.dataset._composed import describe as file_of

_EXAMPLES = 10


def find_leakage(scans: Sequence[Scan]) -> dict[str, Any]:
    """The `findings` for each two data sets of different modes, and which were `compared` or left `unchecked`."""
    findings, compared, unchecked = [], list[list[str]](), list[list[str]]()
    for first, second in itertools.combinations(scans, 2):
        if first.entry["mode"] == second.entry["mode"]:
            continue
        labels = [first.entry["label"], second.entry["label"]]
        whole = all(scan.entry["read"] == scan.entry["size"] for scan in (first, second))
        alike = first.entry["compared"] == second.entry["compared"]
        (compared if whole and alike else unchecked).append(labels)
        found = [_identical(first, second)] if alike else []
        found += [_shared(first, second, key) for key in first.entry["groups"] if key in second.entry["groups"]]
        findings += [{"between": labels, **finding} for finding in found if finding["samples"]]
    return {"findings": findings, "compared": compared, "unchecked": unchecked}


def finding_text(finding: Mapping[str, Any]) -> str:
    """One finding, as a sentence."""
    (first, second), count, keys = finding["between"], finding["samples"], ", ".join(map(repr, finding["keys"]))
    samples = f"{count:,} sample{'s' * (count > 1)} of {second}"
    if finding["kind"] == "identical":
        what = f"{samples} {'have' if count > 1 else 'has'} the same {keys} as one of {first}"
    else:
        what = f"{first} and {second} share {finding['values']:,} value{'s' * (finding['values'] > 1)} of {keys}"
        what += f", in {samples}"
    return f"{what}: {'; '.join(finding['examples'][:3])}{'; …' * (len(finding['examples']) > 3)}."


def _identical(first: Scan, second: Scan) -> dict[str, Any]:
    places = np.flatnonzero(np.isin(second.identities, first.identities))
    examples = [
        f"{_name(second, place)} = {_name(first, np.argmax(first.identities == second.identities[place]))}"
        for place in places[:_EXAMPLES]
    ]
    return {"kind": "identical", "keys": first.entry["compared"], "samples": len(places), "examples": examples}


def _shared(first: Scan, second: Scan, key: str) -> dict[str, Any]:
    ours, theirs = ([_group(value) for value in scan.singles[key]] for scan in (first, second))
    shared = (set(ours) & set(theirs)) - {""}
    return {
        "kind": "group",
        "keys": [key],
        "samples": sum(value in shared for value in theirs),
        "values": len(shared),
        "examples": sorted(shared)[:_EXAMPLES],
    }


def _group(value: Any) -> str:
    """One spelling for 7, 7.0 and "7", as two tables may type a column differently. A missing value is empty."""
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _name(scan: Scan, place: Any) -> str:
    index = int(scan.rows[place])
    file = file_of(scan.dataset, index)
    return f"{scan.entry['label']}[{index}]" + f" ({file})" * bool(file)
