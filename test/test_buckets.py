"""URIs, wherever results are written or read."""

import json
import os
import signal

import cv2
import numpy as np
import pytest
from bucket import s3  # noqa: F401
from fsspec import register_implementation
from fsspec.implementations.memory import MemoryFileSystem
from isolation import SUPPORT, offline  # noqa: F401
from tiny import batches, estimator, mlp, regression, weights

import fe
from fe._core.files import as_path, atomic_path, files_under, write_file
from fe.backend import load_model, save_model
from fe.cli import main
from fe.op.numpyop.univariate import Calibrate, ReadImage
from fe.search import GridSearch
from fe.summary._history import database_at
from fe.trace.io import BestModelSaver, CSVLogger, RestoreWizard, TensorBoard, Traceability

pytestmark = pytest.mark.filterwarnings("ignore:Data leakage")


@pytest.fixture
def uri(tmp_path, monkeypatch):
    """An empty place in fsspec's store in memory. The working directory must stay empty."""
    monkeypatch.chdir(tmp_path)
    yield f"memory://{tmp_path.name}"
    assert os.listdir() == []


def test_a_killed_run_goes_on_from_the_bucket_and_outlasts_a_server_that_drops(s3):  # noqa: F811
    # The library's retries come after random pauses, of which enough must outlast the drop.
    done = s3(SUPPORT / "bucket_run.py")
    found = json.loads(done.stdout.splitlines()[-1])
    resumed, unbroken = found["resumed"], found["unbroken"]
    assert found["killed"] == -signal.SIGKILL
    assert resumed.pop("steps") in ([7, 8, 9, 10, 11, 12], [9, 10, 11, 12]) and len(unbroken.pop("steps")) == 12
    assert resumed == unbroken and len(resumed["files"]) == 4 and resumed["local"] == []
    assert (found["verified"], found["verified after a change"]) == (0, 1)
    assert "data: 4 of 4 files match" in done.stdout and "train-1.parquet: changed" in done.stdout


def test_weights_and_optimizers_go_through_a_uri(framework, uri):
    model, other = mlp(framework, name="m"), mlp(framework, seed=1)
    load_model(other, path := save_model(model, uri, save_optimizer=True), load_optimizer=True)
    assert path.startswith(f"{uri}/m.") and len(files_under(as_path(uri))) == 2
    np.testing.assert_array_equal(weights(other), weights(model))


def test_bundles_and_predictions_go_through_a_uri(uri):
    run, x = estimator(regression(mlp("torch")), batches(1)), batches(1)[0]["x"]
    run.export(f"{uri}/m.fe")
    fe.load(f"{uri}/m.fe").predict({"x": x}).to_csv(f"{uri}/a.csv")
    with atomic_path(f"{uri}/x.npy") as path:
        np.save(path, x)
    assert main(["predict", f"{uri}/m.fe", f"{uri}/x.npy", "--out", f"{uri}/b.csv"]) == 0
    for name in "ab":
        rows = np.loadtxt(as_path(f"{uri}/{name}.csv").read_text().splitlines()[1:], delimiter=",")
        np.testing.assert_allclose(rows[:, -3:], run.predict({"x": x})["y_pred"], atol=1e-6)


def test_searches_logs_and_plots_go_through_a_uri(uri):
    tried = []
    for _ in range(2):
        GridSearch(lambda search_idx, a: tried.append(a) or a, {"a": [1, 2]}, "max").fit(f"{uri}/search")
    write_file(f"{uri}/logs/in/run.txt", "FastEstimator-Train: step: 1; ce: 2.3;\n")
    assert tried == [1, 2]
    assert main(["plot", f"{uri}/search", "--out", f"{uri}/a.png"]) == 0
    assert main(["logs", f"{uri}/logs", "--recursive", "--out", f"{uri}/b.png"]) == 0
    assert all(as_path(f"{uri}/{name}.png").read_bytes().startswith(b"\x89PNG") for name in "ab")


def test_images_and_calibrators_are_read_from_a_uri(uri):
    from fe.op._calibration import fit_calibrator

    pixels = np.arange(12, dtype="uint8").reshape(2, 2, 3)
    write_file(f"{uri}/a.png", cv2.imencode(".png", pixels[..., ::-1])[1].tobytes())
    np.testing.assert_array_equal(ReadImage("x", "x", parent_path=uri).forward(["a.png"], {})[0], pixels)
    np.testing.assert_array_equal(ReadImage("x", "x").forward([f"{uri}/a.png"], {})[0], pixels)
    with pytest.raises(FileNotFoundError, match=f"no image at {uri}/b.png"):
        ReadImage("x", "x", parent_path=uri).forward(["b.png"], {})
    op, scores = Calibrate("p", "p", f"{uri}/c.json"), np.linspace(0.1, 0.9, 20)[:, None]
    for hits in (scores > 0.5, scores > 0.2):
        (calibrator := fit_calibrator(hits, scores, 2)).save(f"{uri}/c.json")
        np.testing.assert_array_equal(op.forward_batch([scores], {})[0], calibrator(scores))


def test_the_history_refuses_a_uri(uri):
    with pytest.raises(ValueError, match="must be a local file"):
        database_at(uri)


class Vault(MemoryFileSystem):
    """The store in memory, behind `vault://ann:hunter2@host/`."""

    protocol = "vault"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("vault://ann:hunter2@host"))


def test_a_password_reaches_no_file_and_no_log(uri, capsys):
    register_implementation("vault", Vault, clobber=True)
    place = uri.replace("memory://", "vault://ann:hunter2@host/")
    for epochs in (1, 2):
        model = mlp("torch", name="m")
        traces = [BestModelSaver(model, place, load_best_final=True), CSVLogger(f"{place}/log.csv"), TensorBoard(place)]
        traces += [Traceability(place), RestoreWizard(place)]
        estimator(regression(model), batches(1), epochs, True, traces=traces).fit()
    assert main(["verify", place]) == main(["diff", place, place]) == 0
    printed = capsys.readouterr().out
    assert "Resuming" in printed and "weights: 1 of 1" in printed and "hunter2" not in printed
    assert not [name for name in files_under(as_path(uri)) if b"hunter2" in as_path(f"{uri}/{name}").read_bytes()]


def test_a_report_takes_uris_in_the_data_for_text(uri):
    write_file(f"{uri}/page", "It is there.")
    rows = {**batches(1)[0], "source": np.array([f"{uri}/page"] * 4)}
    pipeline = fe.Pipeline(rows, batch_size=4, num_process=0)
    fe.Estimator(pipeline, fe.Network(regression(mlp("torch"))), 1, traces=Traceability(uri)).fit(verbose=0)
    assert json.loads(as_path(f"{uri}/record.json").read_text())["data"][0]["files"] == {}


def test_rays_own_checkpoints_stay_at_a_uri_only_after_a_failure(uri):
    pytest.importorskip("ray")
    strategy = fe.distribute.Ray(1, storage_path=uri)
    with strategy._folder() as folder:
        write_file(folder / "fe-checkpoint-000001/manifest.json", "{}")
    assert files_under(as_path(uri)) == []
    with pytest.raises(KeyError) as failure, strategy._folder() as folder:
        write_file(folder / "fe-checkpoint-000001/manifest.json", "{}")
        raise KeyError
    assert f"RestoreWizard('{folder}')" in failure.value.__notes__[0] and len(files_under(folder)) == 1
