"""On two ranks of torch, plain or sharded, a run gives what one process gives, or is refused before step 1."""

import pickle
import shutil
from pathlib import Path

import pytest
import spread
import spread_checks
import spread_torch
from isolation import offline  # noqa: F401

CASES = [*((name, False) for name in spread_torch.ALIKE), *((name, True) for name in spread_torch.SHARDED)]


@pytest.fixture(scope="module")
def on_ranks(offline, tmp_path_factory):  # noqa: F811
    folder, script = tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("on_two_ranks.py")
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    done = offline(*torchrun, script, folder, check=False)
    ranks = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("?.pickle"))]

    def results_of(name, shard):
        assert len(ranks) == 2 and all((name, shard) in results for results in ranks), done.stderr[-8000:]
        return [results[name, shard] for results in ranks]

    return results_of


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "shard"), CASES)
def test_two_ranks_give_what_one_process_gives(on_ranks, name, shard, tmp_path):
    first, second = on_ranks(name, shard)
    spread.assert_alike(first, spread_torch.ALIKE[name](spread.Setting("torch", None, tmp_path)), tolerance=1e-5)
    if second:
        spread.assert_alike(second, first, tolerance=0)


def test_sharded_ranks_resume_after_one_is_killed(on_ranks, tmp_path):
    expected = {**spread_torch.killed(spread.Setting("torch", None, tmp_path), kills=False), "resumes": 1}
    for found in on_ranks("killed", True):
        spread.assert_alike(found, expected, tolerance=1e-5)


@pytest.mark.parametrize("name", spread_checks.CHECKS)
def test_the_ranks_pass_their_own_checks(on_ranks, name):
    assert on_ranks(name, False) == [None, None]


def test_a_stored_checkpoint_in_parts_goes_on_in_one_process(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/checkpoints/format_2_in_parts", tmp_path / "stored")
    runs = [spread_torch.stored_run(spread.Setting("torch", None, tmp_path / name), 2) for name in ("stored", "new")]
    with pytest.warns(UserWarning, match="number of workers was 2"):
        resumed = spread_torch.fitted(runs[0])
    assert [resume["step"] for resume in runs[0].system.engine.resumes] == [3]
    spread.assert_alike(resumed, spread_torch.fitted(runs[1]))
