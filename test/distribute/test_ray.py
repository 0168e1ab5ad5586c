"""`fe.distribute.Ray` on a real local Ray, beside the same cases in one process."""

import json
import ntpath
import os
import pickle
import posixpath
import sqlite3
import sys
import threading
from pathlib import Path

import on_ray
import pytest
import spread
import tiny
from isolation import offline  # noqa: F401

import fe
from fe.distribute import Ray, _local_ray
from fe.op.tensorop.model import ModelOp
from fe.trace import Trace

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Launch:
    def __init__(self, run, framework, folder):
        self.framework, self.folder = framework, folder
        self.done = run(
            on_ray.__file__, framework, folder, env={"FE_HISTORY": str(folder / "history.db")}, timeout=2400
        )
        self._results = pickle.loads((folder / "results.pickle").read_bytes())

    def __getitem__(self, case):
        assert case in self._results, self.done.stderr[-8000:]
        return self._results[case]


@pytest.fixture(scope="module")
def torch_launch(offline, tmp_path_factory):  # noqa: F811
    return Launch(offline, "torch", tmp_path_factory.mktemp("ray"))


@pytest.fixture(scope="module")
def tf_launch(offline, tmp_path_factory):  # noqa: F811
    return Launch(offline, "tf", tmp_path_factory.mktemp("ray"))


def compare(launch, folder, *cases):
    kept = []
    for case in cases:
        alone = case(spread.Setting(launch.framework, None, folder), kept)
        spread.assert_alike(launch[case.__name__]["seen"], alone, case.__name__)


def test_the_caller_ends_up_as_after_fits_and_a_test_of_its_own(torch_launch, tmp_path):
    compare(torch_launch, tmp_path, on_ray.first_fit, on_ray.second_fit_and_test)


def test_a_sharded_model_comes_back_whole(torch_launch, tmp_path):
    compare(torch_launch, tmp_path, on_ray.sharded)


def test_the_log_reaches_the_caller_once_and_bare(torch_launch):
    lines = torch_launch["first_fit"]["printed"].splitlines()
    assert lines[0].startswith("FastEstimator-Start: ") and lines.count("From the trace") == 1
    assert all(line.startswith(("FastEstimator-", "Eval Progress", "From the trace")) for line in lines)
    assert torch_launch["second_fit_and_test"]["printed"] == ""


def test_files_are_written_where_the_caller_would_write_them(torch_launch):
    folder = torch_launch.folder
    home, workers = (folder / "relative.txt").read_text().split("\n")
    assert workers == "2" and home == torch_launch["surroundings"]["seen"]["home"]
    record = json.loads((folder / "report" / "record.json").read_text())
    assert (record["fit"]["status"], record["problems"]) == ("completed", [])
    assert Path(record["code"]["script"]).name == "on_ray.py"


def test_each_fit_is_recorded_once_by_the_caller(torch_launch):
    with sqlite3.connect(torch_launch.folder / "history.db") as database:
        runs = database.execute("select status, step, script from runs order by started").fetchall()
    statuses = ["completed"] * 4 + ["failed", "interrupted", "completed", "failed", "interrupted", "failed"]
    assert [status for status, _, _ in runs] == statuses
    assert runs[0][1] == 10 and {Path(script).name for _, _, script in runs} == {"on_ray.py"}


def test_a_local_ray_is_gone_afterwards_and_the_scripts_is_not(torch_launch):
    seen = torch_launch["surroundings"]["seen"]
    assert (seen["variables"], seen["hooks"], seen["left"], seen["up"]) == (set(), True, [], False)
    assert torch_launch["with_the_scripts_ray"]["seen"]["up"]


@pytest.mark.parametrize("framework", ["torch", "tf"])
def test_a_killed_worker_restarts_and_ends_as_an_unbroken_run_on_one(framework, request, tmp_path):
    launch = request.getfixturevalue(f"{framework}_launch")
    compare(launch, tmp_path, on_ray.killed, *[on_ray.evaluated] * (framework == "tf"))
    steps = (launch.folder / "steps").read_text().split()
    assert steps[:13] == [str(step) for step in (*range(1, 9), *range(6, 11))]
    assert (launch.folder / "closed").exists()
    assert "retry 1 of 3" in launch["killed"]["printed"]
    assert not any((launch.folder / "storage").iterdir())


def test_retries_run_out(torch_launch):
    seen = torch_launch["out_of_retries"]["seen"]
    assert "max_retries=0" in seen["text"] and seen["unchanged"]


def test_an_exception_keeps_its_type_and_traceback_and_is_not_retried(torch_launch):
    seen = torch_launch["raising"]["seen"]
    assert (seen["sample"], seen["tries"]) == (19, "x")
    assert "On worker 1" in seen["text"] and 'raise Refusal(19, reason="unreadable")' in seen["text"]


def test_sigterm_makes_the_workers_save(torch_launch, tmp_path):
    alone = on_ray.interrupted(spread.Setting("torch", None, tmp_path), [])
    spread.assert_alike(torch_launch["interrupted"]["seen"], {**alone, "resumes": [3]})


def test_ctrl_c_ends_the_workers_and_gives_their_resources_back(torch_launch):
    seen = torch_launch["abandoned"]["seen"]
    assert (seen["alive"], seen["taken"]) == (False, 0)


def test_a_worker_that_stalls_is_named_and_not_retried_and_the_other_closes_its_traces(tf_launch):
    stalled = tf_launch["stalled"]
    assert stalled["seen"]["text"].startswith("Worker 1 kept the others waiting for 20 s")
    assert "in hold" in stalled["seen"]["text"] and stalled["seen"]["closed"] and "retry" not in stalled["printed"]


def test_torch_workers_see_all_gpus_and_take_their_own_and_tensorflows_see_only_that(torch_launch, tf_launch):
    assert set((torch_launch.folder / "gpus").read_text().splitlines()) == {"98,99 0", "98,99 1"}
    assert set((tf_launch.folder / "gpus").read_text().splitlines()) == {"98 0", "99 0"}


def test_workers_are_ray_trains_which_calls_no_other_rays_dashboard(torch_launch):
    assert torch_launch["abandoned"]["seen"]["surroundings"] == ["1", "True"]
    assert not torch_launch["undisturbed"]["seen"]["called"]


@pytest.fixture
def no_start(monkeypatch):
    """Whatever gets as far as starting Ray raises a LookupError."""

    def refuse(*arguments):
        raise LookupError("Ray would start")

    monkeypatch.setattr("fe.distribute._ray.local_ray", refuse)


def test_mistakes_show_before_ray_starts(no_start):
    model = tiny.mlp("torch")
    with pytest.raises(fe.GraphError, match="Did you mean 'x'"):
        tiny.estimator([ModelOp(model, "xx", "z"), *tiny.regression(model)], strategy=Ray(2)).fit()
    locked = Trace()
    locked.lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be sent to Ray's workers.*lock.*on_begin"):
        tiny.estimator(tiny.regression(model), traces=locked, strategy=Ray(2)).fit()


def test_synchronized_batch_norm_on_keras_is_refused_unless_it_is_frozen(no_start):
    import keras

    layers = [keras.Input([3]), keras.layers.BatchNormalization(synchronized=True), keras.layers.Dense(3)]
    model = fe.build(lambda: keras.Sequential(layers), "sgd")
    with pytest.raises(fe.GraphError, match="synchronized=False.*MirroredStrategy"):
        tiny.estimator(tiny.regression(model), strategy=Ray(2)).fit()
    layers[1].trainable = False
    with pytest.raises(LookupError):
        tiny.estimator(tiny.regression(model), strategy=Ray(2)).fit()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_workers": 0}, "num_workers must be at least 1"),
        ({"max_retries": -1}, "max_retries must be at least 0"),
        ({"address": 6379}, "address is text"),
        ({"storage_path": 3}, "storage_path must be the path"),
        ({"resources_per_worker": 4}, "is a dict"),
        ({"resources_per_worker": {"CPU": -1}}, "at least 0"),
        ({"resources_per_worker": {"CPU": 0}}, "must reserve something"),
        ({"resources_per_worker": {"GPU": 1}}, "use_gpu is False"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Ray(**{"num_workers": 2, **arguments})


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r'needs ray.*pip install ".\[ray\]"'):
        Ray(2)


def test_a_local_ray_gets_the_settings_that_keep_it_on_loopback(monkeypatch, tmp_path):
    ray, scratch = _local_ray.import_ray(), tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True)
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    before, token = dict(os.environ), tmp_path / ".ray" / "auth_token"
    with _local_ray._on_loopback(scratch):
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER and "RAY_ADDRESS" not in os.environ
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        for paths in (posixpath, ntpath):  # Ray asks the system that it runs on.
            assert Path(paths.expanduser("~/ray_bootstrap_config.yaml")).exists()
        assert Path(os.environ["RAY_AUTH_TOKEN_PATH"]) == token and token.stat().st_mode & 0o777 == 0o600
        made = token.read_text()
    assert dict(os.environ) == before and ray._private.ray_constants.ENABLE_RAY_CLUSTER
    with _local_ray._on_loopback(scratch):
        assert len(made) == 64 and token.read_text() == made
