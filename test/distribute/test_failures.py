"""`Torchrun` under srun's variables: it trains, and a worker that raises or stalls ends the job and is named."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import spread
import tiny
from isolation import offline  # noqa: F401

import fe
from fe._collective.variables import first_host, seat
from fe._collective.watch import Pulse, find_stall


class Ending(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="module")
def ended(offline, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("srun")
    script = Path(__file__).with_name("under_srun.py")
    offline(script, folder, env={"OMP_NUM_THREADS": "1", "FE_HISTORY": "0"}, timeout=1200)

    def read(job, rank):
        status, out, err = ((folder / f"{job}.{rank}.{kind}").read_text() for kind in Ending._fields)
        return Ending(int(status), out, err)

    return read


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_slow_workers_and_an_error_that_all_catch_end_nothing(ended, tmp_path):
    fe.enable_deterministic(3)
    setting = spread.Setting("torch", None, tmp_path)
    alone = spread.fitted(setting.estimator(tiny.regression(setting.model())))["weights"]
    for rank in range(3):
        status, out, err = ended("slow", rank)
        assert status == 0, err
        np.testing.assert_allclose(json.loads(out), alone, atol=1e-6)


@pytest.mark.parametrize(("job", "culprit"), [("raises", 2), ("first_raises", 0)])
def test_all_name_the_worker_that_raised(ended, job, culprit):
    for rank in range(3):
        status, _, err = ended(job, rank)
        named = f"Raised on worker {rank} of 3" if rank == culprit else f"Worker {culprit} raised ValueError: no such"
        assert status == 1 and named in err, err


def test_a_worker_that_failed_does_not_wait_for_nccl_to_shut_down(ended):
    """In the first job, gloo passes for NCCL."""
    assert "destroyed" not in ended("raises", 2).err
    assert "destroyed" in ended("first_raises", 0).err and "destroyed" in ended("slow", 0).err


def test_workers_that_nothing_wakes_are_ended_and_the_one_that_caught_its_error_cannot_go_on(ended):
    for rank in (1, 2):
        status, _, err = ended("raises_and_stays", rank)
        assert status == 1 and f"Ending worker {rank}. Worker 0 raised ValueError: no such luck" in err, err
    assert "did not fail on all workers alike" in ended("raises_and_stays", 0).err


def test_a_stall_is_traced_through_collectives_that_torch_issues_on_the_scripts_groups(ended):
    """Worker 0 waits for both of the others, of which worker 1 waits in DDP's backward pass."""
    for rank in range(3):
        status, _, err = ended("stalls_in_the_scripts_group", rank)
        assert status == 1 and "Worker 2 kept the others waiting for 6 s" in err and "in asleep" in err, err
    first = ended("stalls_in_the_scripts_group", 0)
    assert "TimeoutError: Worker 2" in first.err and first.out == "0:00:00\n"


@pytest.mark.parametrize(
    ("job", "rank", "message"),
    [
        ("freezes", 0, "TimeoutError: Worker 1 kept the others waiting"),
        ("freezes", 2, "Worker 1 kept the others waiting"),
        ("first_freezes", 1, "Worker 0, or the launcher beside it, has ended or is frozen"),
        ("never_come", 0, "TimeoutError: Workers 1, 2 kept the others waiting"),
    ],
)
def test_workers_that_say_nothing_are_named(ended, job, rank, message):
    status, _, err = ended(job, rank)
    assert status and message in err, err


def test_workers_in_different_collectives_are_both_named():
    pulses = [Pulse({"a": 2, "b": 1}, 9), Pulse({"a": 1, "b": 2}, 9)]
    assert find_stall(pulses[0], pulses, 10) is None
    assert find_stall(pulses[0], pulses, 9) == ([0, 1], "Workers 0, 1 have waited in different collectives for 9 s.")


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[03-05,9],x", "gpu03"), ("n1,n[2-3]", "n1"), ("r[1,2]-n[07-9].ib,b", "r1-n07.ib")],
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def test_torchruns_variables_come_before_sruns_and_sbatch_alone_is_no_launcher(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "12"})
    with pytest.raises(RuntimeError, match="torchrun or srun"):
        seat()
    os.environ.update(SLURM_STEP_NODELIST="n[1-2]", SLURM_STEP_ID="0")
    first = seat()
    assert first[:3] == (5, 8, "n1")
    os.environ.update(SLURM_STEP_ID="1")
    assert seat().port != first.port
    os.environ.update(MASTER_ADDR="head", MASTER_PORT="99")
    assert seat() == (5, 8, "head", 99)
    os.environ.update(RANK="2", WORLD_SIZE="4")
    assert seat() == (2, 4, "head", 99)


@pytest.mark.parametrize("strategy", [fe.distribute.Torchrun, lambda **options: fe.distribute.Ray(2, **options)])
def test_the_timeout_is_a_duration(strategy):
    assert (strategy().timeout, strategy(timeout="1h30m").timeout, strategy().shard) == (1800, 5400, False)
    for bad in (0, "soon"):
        with pytest.raises(ValueError, match="timeout"):
            strategy(timeout=bad)
