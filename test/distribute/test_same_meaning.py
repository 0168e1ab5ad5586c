"""Every scenario gives on several workers what it gives on one: under torchrun, and on TensorFlow's collectives."""

import itertools
import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import spread
import tiny
from isolation import offline  # noqa: F401

SCRIPT = Path(__file__).with_name("in_a_group.py")


class Launch(NamedTuple):
    framework: str
    ranks: list
    done: object

    def of(self, name):
        assert all(name in results for results in self.ranks), self.done.stderr[-8000:]
        return [results[name] for results in self.ranks]


@pytest.fixture(scope="module", params=[("torch", 4), ("tf", 2)], ids=["torchrun-4", "tf-2"])
def launch(request, offline, tmp_path_factory):  # noqa: F811
    (framework, size), folder = request.param, tmp_path_factory.mktemp("workers")
    if framework == "torch":
        torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={size}"]
        done = offline(*torchrun, SCRIPT, framework, folder, check=False)
    else:
        done = offline(SCRIPT, framework, folder, size, check=False)
    files = [folder / f"{rank}.pickle" for rank in range(size)]
    return Launch(framework, [pickle.loads(file.read_bytes()) if file.exists() else {} for file in files], done)


def test_the_script_ends_cleanly_and_only_one_worker_prints(launch):
    assert launch.done.returncode == 0, launch.done.stderr[-8000:]
    assert [line[:9] for line in launch.done.stdout.splitlines()] == ["Epoch 1/1"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", spread.SCENARIOS)
def test_several_workers_give_what_one_gives(launch, name, tmp_path):
    first, *others = launch.of(name)
    spread.assert_alike(first, spread.SCENARIOS[name](spread.Setting(launch.framework, None, tmp_path)))
    for other in filter(None, others):
        spread.assert_alike(other, first, tolerance=0)


def test_eval_counts_each_row_once_and_traces_see_whole_batches_in_order(launch):
    seen = launch.of("uneven_batches_with_clipping")[0]
    assert seen["history"]["eval"]["confusion_matrix"][10].sum() == 11
    assert seen["before"][-3:] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10]]
    assert sorted(itertools.chain(*seen["before"][:5])) == list(range(21))


def test_the_scenarios_reach_the_cases_that_they_are_named_for(launch):
    first = {name: launch.of(name)[0] for name in spread.SCENARIOS}
    assert len(set(first["a_loop_that_updates"]["history"]["train"]["passes"].values())) > 1
    assert 1 < first["traces_that_steer_and_save"]["at"][0] < 9
    assert first["weight_decay_and_a_stop_within_an_epoch"]["at"] == (3, 13)
    assert first["a_row_that_is_not_finite"]["history"]["train"]["skipped_updates"] == {5: 1, 10: 2}
    assert first["a_stream_that_runs_out"]["at"] == (2, 5)
    assert first["a_run_that_stopped_early_stays_stopped"]["at"] == (2, 10)


def test_each_worker_loads_its_part_and_draws_its_own_dropout(launch):
    workers = launch.of("per_worker")
    assert sorted(itertools.chain(*(worker["loaded"] for worker in workers))) == list(range(24))
    assert {len(worker["loaded"]) for worker in workers} == {24 // len(workers)}
    assert [worker["calls"] for worker in workers] == [3] + [0] * (len(workers) - 1)
    for worker in workers[1:]:
        assert not np.allclose(worker["mask"], workers[0]["mask"])
        np.testing.assert_array_equal(worker["weights in eval"], workers[0]["weights in eval"])


def test_torchrun_says_how_to_start_the_script(monkeypatch):
    from fe.distribute import Torchrun

    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match="RANK is not set.*torchrun --standalone"):
        tiny.estimator(tiny.regression(tiny.mlp("torch")), strategy=Torchrun()).fit()
    with pytest.raises(TypeError, match="For Keras, use fe.distribute.Ray"):
        tiny.estimator(tiny.regression(tiny.mlp("tf")), strategy=Torchrun()).fit()
