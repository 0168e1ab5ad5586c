import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fe._core.errors import DataError
from fe.op._calibration import equal_mass_edges, fit_calibrator, load_calibrator

SAMPLE = Path(__file__).parents[1] / "stored/calibrators/calibrator_format_1.json"


def test_format_1_is_still_read():
    # A slope of one half takes 0.8 to 2/3 and 0.9 to 3/4.
    calibrator = load_calibrator(SAMPLE)
    assert calibrator([[0.2, 0.8], [0.1, 0.9], [1, 0]]).tolist() == [[0.125, 0.25], [0.125, 0.875], [0.75, 0.25]]
    assert calibrator([0.5, 0.5]).tolist() == [0.5, 0.25]


def test_a_file_with_a_byte_order_mark_is_read(tmp_path):
    (tmp_path / "c.json").write_text(SAMPLE.read_text(), encoding="utf-8-sig")
    assert load_calibrator(tmp_path / "c.json")([0.5, 0.5]).tolist() == [0.5, 0.25]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "Upgrade fe"),
        ({"kind": "other"}, "not a calibrator"),
        ({"classes": []}, "damaged"),
        ({"classes": [{"slope": 1, "intercept": 0, "edges": [0.5], "values": [0.5]}]}, "damaged"),
    ],
)
def test_other_files_are_explained(tmp_path, change, message):
    (tmp_path / "c.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(DataError, match=message):
        load_calibrator(tmp_path / "c.json")


def test_pickles_are_not_read(tmp_path):
    (tmp_path / "c.pkl").write_bytes(pickle.dumps([1]))
    with pytest.raises(DataError, match="pickles are not read"):
        load_calibrator(tmp_path / "c.pkl")


def test_wrong_inputs_are_explained():
    with pytest.raises(DataError, match="2 probabilities per sample"):
        load_calibrator(SAMPLE)(np.ones((4, 3)))
    with pytest.raises(DataError, match="softmax"):
        load_calibrator(SAMPLE)([[3.0, -1.0]])


@given(st.lists(st.floats(0, 1), min_size=1, max_size=40), st.integers(1, 12))
def test_no_bin_is_empty(values, num_bins):
    edges = equal_mass_edges(np.array(values), num_bins)
    assert len(edges) < num_bins
    assert set(np.searchsorted(edges, values)) == set(range(len(edges) + 1))


def test_recovers_the_true_probabilities():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (20_000, 1))
    truth, claimed = 1 / (1 + np.exp(-logits)), 1 / (1 + np.exp(-(3 * logits + 1)))
    calibrated = fit_calibrator(rng.random(logits.shape) < truth, claimed, 50)(claimed)
    assert len(np.unique(calibrated)) == 50
    assert np.abs(calibrated - truth).mean() < 0.01 < 0.1 < np.abs(claimed - truth).mean()


@pytest.mark.filterwarnings("error")
def test_certain_and_absent_classes_stay_finite():
    hits = np.eye(3, dtype=bool)[[0, 1] * 9]
    calibrated = fit_calibrator(hits, hits.astype(np.float32), 10)(hits[:1].astype(np.float32))
    np.testing.assert_allclose(calibrated, [[10 / 11, 1 / 11, 1 / 20]], atol=1e-3)
