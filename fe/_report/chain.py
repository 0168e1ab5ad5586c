"""The files that hang on a record, where they lie now, and whether the exports among them hold the tested weights."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from fe._core.files import PREVIOUS, Location, as_path, is_uri, names_in
from fe._core.previous import last_number, set_aside_since
from fe._core.secrets import MASK
from fe._report.record import Record, hash_file
from fe._report.shipped import Shipped

Link = Mapping[str, Any]
"""A file that a run wrote: its `path` and `sha256`, and, for when either is moved, the report's `folder` and the
highest number in `previous` beside it, which any folder that it is set aside in comes `after`."""

_EXPORTS = (".fe", ".onnx")
_WEIGHTS = (".pt", ".pth", ".h5", ".keras", ".safetensors")


def link_to(path: Location, folder: Location) -> dict[str, Any]:
    """The link from the report in `folder` to the file `path`, as it is now."""
    path = path.absolute()
    return {"path": str(path), "sha256": hash_file(path), "folder": str(folder), "after": last_number(path.parent)}


def links_of(record: Record) -> dict[str, list[Link]]:
    """The files that the run wrote, by kind, oldest first."""
    after = record.get("saved_after", {})
    return {
        "weights": [
            {"path": path, "sha256": digest, "folder": record["folder"], "after": after.get(path, 0)}
            for path, digest in record["saved"].items()
        ],
        "test report": [link for run in record["evaluations"] for link in run.get("reports", ())],
        "export": record.get("exports", []),
    }


def is_set_aside(folder: Location) -> bool:
    return folder.parent.name == PREVIOUS and folder.name.isdecimal()


def place_of(link: Link, here: Location) -> Location:
    """Where to look for a file that the report in `here` links to. One that was set aside since is in `previous`."""
    place = moved(link["path"], link["folder"], here)
    return set_aside_since(place, link["after"]) or place


def moved(path: str, then: str, here: Location) -> Location:
    """Where a file lies from the report, if the two were moved together from `then`, or else where it was."""
    if str(here) != then and is_set_aside(here):
        here = here.parent.parent
    root = "/".join(then.split("/")[:3]) if is_uri(then) else ""
    recorded = as_path(path.replace(f"://{MASK}@", "://"))  # The library has to find the credentials.
    if is_uri(path) != bool(root) or (root and not path.startswith(f"{root}/")) or (then == str(here) and not root):
        return recorded
    try:
        relative = os.path.relpath(path.removeprefix(root), then.removeprefix(root) or "/")
    except ValueError:  # On another drive.
        return recorded
    found = here / relative.replace(os.sep, "/") if is_uri(here) else as_path(os.path.normpath(f"{here}/{relative}"))
    return found if not relative.startswith(os.pardir) or found.exists() else recorded


def links_inside(record: Record) -> dict[str, Link]:
    """The latest link to each file that was written within the report's folder, by its name there."""
    found = {}
    for link in (link for links in links_of(record).values() for link in links):
        path, folder = (_plain(link[key]).replace(os.sep, "/") for key in ("path", "folder"))
        if path.startswith(inside := folder.rstrip("/") + "/"):
            found[path.removeprefix(inside)] = link
    return found


def strays(record: Record, here: Location, weights: bool = False) -> list[str]:
    """The names of the files in a report's folder that would be taken for this run's, but are not.

    Those are exports and test reports, files that have taken the place of the run's, and any `weights` if asked for.
    """
    if is_set_aside(here):  # Its folder also takes in the files of other runs.
        return []
    inside, endings = links_inside(record), _EXPORTS + _WEIGHTS * weights
    names = [name for name in names_in(here) if name.lower().endswith(endings) or name.startswith("test_report.")]
    return [
        name
        for name in dict.fromkeys([*names, *inside])
        if (here / name).is_file()
        and not name.startswith(".tmp-")
        and (name not in inside or _plain(place_of(inside[name], here)) != _plain(here / name))
    ]


def _plain(path: str | Location) -> str:
    """One spelling for "out" and "../project/out"."""
    return str(path) if is_uri(path) else os.path.normpath(str(path))


def latest_exports(record: Record) -> list[Link]:
    """The exports that no later one has replaced."""
    return list({link["path"]: link for link in record.get("exports", ())}.values())


def replaced_exports(record: Record, here: Location) -> list[Location]:
    """The paths of the latest exports that hold a file which this report does not know, though it is not set aside."""
    paths = {
        moved(link["path"], link["folder"], here): link for link in latest_exports(record) if not is_set_aside(here)
    }
    return [
        path
        for path, link in paths.items()
        if place_of(link, here) != path and hash_file(path) not in (None, link["sha256"])
    ]


def completed_tests(record: Record) -> list[dict[str, Any]]:
    return [run for run in record["evaluations"] if run["mode"] == "test" and run["status"] == "completed"]


def foreign_in(run: Mapping[str, Any]) -> list[str]:
    """The models whose weights in a test are not known to come from the record's training."""
    return [name for name, one in run.get("tested", {}).items() if one.get("foreign")]


def foreign_now(record: Record) -> bool:
    """Whether the last test, or one that vouches for an export, was of such weights."""
    last = [run for run in completed_tests(record) if not run.get("outdated")][-1:]
    shipped = (run for link in latest_exports(record) for run in tests_of(link["weights"], record)[-1:])
    return any(map(foreign_in, [*last, *shipped]))


def tests_of(weights: Mapping[str, str | None], record: Record) -> list[dict[str, Any]]:
    """The tests in which the models had all these weights. Automatic names differ between processes, so none counts."""
    return [run for run in completed_tests(record) if weights and {*weights.values()} <= {*run["weights"].values()}]


def tests_like(export: Link, tests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those of the tests of an export's weights that decided by its thresholds, and by no others."""
    return [run for run in tests if "decisions" not in run or _are_close(_thresholds(run), _thresholds(export))]


def _thresholds(run: Mapping[str, Any]) -> dict[str, Any]:
    return {key: one["threshold"] for key, one in run.get("decisions", {}).items()}


def _are_close(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Another process may choose a threshold again, from scores that are rounded differently."""
    pairs = ((np.asarray(ours[key], float), np.asarray(theirs[key], float)) for key in ours)
    return ours.keys() == theirs.keys() and all(
        one.shape == other.shape and np.allclose(one, other, rtol=1e-5, atol=0, equal_nan=True) for one, other in pairs
    )


def has_failed(export: Link, record: Record) -> bool:
    """Whether a test of what an export holds has failed a requirement."""
    return any(run.get("failures") for run in tests_like(export, tests_of(export["weights"], record)))


def untested(shipped: Shipped, export: Link, record: Record) -> str | None:
    """Why the weights and thresholds in an exported file are not those of a test, or None if they are."""
    if not completed_tests(record):
        return "its weights were never tested, as the report holds no completed test"
    if not (tests := tests_of(shipped.weights, record)):
        return "its weights are not the tested ones"
    if not (tests := tests_like(export, tests)):
        return "it has the tested weights, but another operating point than they were tested at"
    if not (listed := [run["tensors"] for run in tests if "tensors" in run]):  # Format 1 lists none.
        return None
    foreign = min(len(shipped.tensors - {*tensors, *export["derived"]}) for tensors in listed)
    return f"it states the tested weights, but {foreign} of its tensors are others" if foreign else None
