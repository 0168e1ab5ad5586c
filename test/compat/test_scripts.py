"""Scripts in FastEstimator's idiom run unchanged, and log what they logged under FastEstimator 1.7."""

import json
import math
import sys
import tempfile
from pathlib import Path

import pytest
from compat.record import NAMES, history_of

from fe.cli._script import load_script

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "fastestimator_1.7.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_script_logs_the_same_values_at_the_same_steps(name, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    found = history_of(load_script(HERE / "scripts" / f"{name}.py"))
    for key, values in RECORDED[name].items():
        # The two ways in which the history differs, as docs/migrating.md says.
        if key.endswith("_lr") and len(values) == 1 and key not in found:
            continue
        if key.startswith("train/") and "|" in key and key not in found:
            found[key] = {step: found[key.partition("|")[0]][step] for step in values}
        assert found[key].keys() == values.keys(), key
        if name == "augmentation":
            assert all(map(math.isfinite, found[key].values())), key
        else:
            assert found[key] == pytest.approx(values, rel=1e-4, abs=1e-7), key
