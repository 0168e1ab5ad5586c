"""Searches that a release left half done, and a report that it wrote.

To store them anew: PYTHONPATH=<a checkout of the release> python test/support/unfinished.py test/stored
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from fe.search import GoldenSection, GridSearch, OptunaSearch

DONE = 3
"""The number of trials that each stored search has finished."""

SEARCHES = {
    "grid": lambda fn: GridSearch(fn, {"x": [0.5, 2], "shape": [(1,), (2, 3), ()]}, "min", name="grid"),
    "golden": lambda fn: GoldenSection(fn, 0, 4, 5, "min", integer=False, name="golden"),
    "optuna": lambda fn: OptunaSearch(
        fn, {"x": [n / 2 for n in range(9)], "shape": [(1,), ()]}, 6, "min", seed=1, name="optuna"
    ),
}


def score(x, shape=()):
    return (x - 1) ** 2 + len(shape)


def store_searches(folder):
    def interrupted(search_idx, x, shape=()):
        if search_idx > DONE:
            raise KeyboardInterrupt
        return score(x, shape)

    for make in SEARCHES.values():
        with suppress(KeyboardInterrupt):
            make(interrupted).fit(folder)


def store_report(study):
    """Train in a copy of `study`, and keep the report with nothing in it that is of this machine."""
    from fe._report.pages import write_report

    shutil.rmtree(study / "out", ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(study, Path(scratch).resolve() / "study")
        command = [sys.executable, "-B", "-m", "fe", "train", "train.py", "--seed", "3"]
        subprocess.run(command, cwd=copy, env={**os.environ, "FE_HISTORY": "0"}, check=True)
        record = json.loads((copy / "out/record.json").read_text().replace(str(copy), "/study"))
        record["packages"] = {name: record["packages"][name] for name in ("python", "fe-estimator", "numpy", "torch")}
        record["machine"] |= {"system": "Linux", "processor": "x86_64", "cores": 4, "memory_gib": 16.0}
        write_report(copy / "out", record)
        (state,) = copy.glob("out/state/*/state.json")
        state.write_text(state.read_text().replace(str(copy), "/study"))
        manifest = json.loads(state.with_name("manifest.json").read_text())
        manifest["sha256"][state.name] = hashlib.sha256(state.read_bytes()).hexdigest()
        state.with_name("manifest.json").write_text(json.dumps(manifest))
        shutil.copytree(copy / "out", study / "out", ignore=shutil.ignore_patterns("*.lock"))


if __name__ == "__main__":
    store_searches(Path(sys.argv[1], "searches"))
    store_report(Path(sys.argv[1], "reports/study"))
