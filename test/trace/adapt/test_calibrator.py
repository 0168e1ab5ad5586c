import numpy as np
import pytest
from metric_runs import classified, feed, native, score
from sklearn.datasets import load_digits
from sklearn.naive_bayes import GaussianNB

from fe._core.data import Data
from fe.op._calibration import _logistic_fit, load_calibrator
from fe.trace.adapt.calibrator import PBMCalibrator
from fe.trace.metric import CalibrationError


def end(trace, **given):
    trace.on_epoch_end(data := Data(given))
    return data


def test_an_overconfident_model_improves_on_unseen_digits(tmp_path):
    x, y = load_digits(return_X_y=True)
    pred = GaussianNB().fit(x[::3], y[::3]).predict_proba(x)
    end(feed(PBMCalibrator("y", "p", save_path=tmp_path / "new" / "c.json"), y[1::3], pred[1::3], 64))
    raw, true = pred[2::3], y[2::3]
    calibrated = load_calibrator(tmp_path / "new" / "c.json")(raw)
    assert score(CalibrationError("y", "p"), true, calibrated) < 0.7 * score(CalibrationError("y", "p"), true, raw)
    assert np.mean(calibrated.argmax(1) == true) > np.mean(raw.argmax(1) == true) - 0.02


def test_the_file_gives_what_later_traces_get(framework, tmp_path):
    true, pred = classified(0, 3)
    trace = PBMCalibrator("y", "p", save_path=tmp_path / "c.json", num_bins=5)
    data = end(feed(trace, native(framework, true), native(framework, pred), 7))
    np.testing.assert_array_equal(data["p_calibrated"], load_calibrator(tmp_path / "c.json")(pred))
    assert len(np.unique(data["p_calibrated"][:, 0])) == 5
    assert not data.read_logs()


def test_saves_only_for_the_best_epoch(tmp_path):
    path = tmp_path / "c.json"
    trace = feed(PBMCalibrator("y", "p", save_path=path, save_if_key="since_best"), *classified(0, 3))
    assert "since_best" in trace.inputs
    end(trace, since_best=1)
    assert not path.exists()
    end(trace, since_best=0)
    assert path.exists()


def test_arguments_that_could_not_save_are_refused(tmp_path):
    with pytest.raises(ValueError, match="needs a save_path"):
        PBMCalibrator("y", "p", save_if_key="since_best")
    with pytest.raises(ValueError, match="folder"):
        PBMCalibrator("y", "p", save_path=tmp_path)


def test_platts_line_is_the_one_that_made_the_targets():
    x = np.random.default_rng(0).normal(0, 8, 500)
    np.testing.assert_allclose(_logistic_fit(x, 1 / (1 + np.exp(0.7 - 0.4 * x))), (0.4, -0.7), atol=1e-6)
    slope, intercept = _logistic_fit(np.full(9, -27.6), np.full(9, 0.2))
    assert (slope, intercept - 27.6 * slope) == pytest.approx((0, np.log(0.25)), abs=1e-3)
