"""Runs that release 0.1.0 recorded come out the same, and the checkpoints that it wrote go on.

Hooks, their places, sample ids, augmented values and the steps of the history must match exactly. Weights, the history
and saved files must match within `recording.TOLERANCE`. The record of a resumed run ends as its unbroken run did, which
`record_runs.py` checks.
"""

import json
import shutil
from pathlib import Path

import pytest
import resumed_scripts
import run_scripts
from isolation import offline  # noqa: F401
from record_runs import GROUPS, checkpoint
from recording import STORED, after_restart, assert_same, joined, play, stored

pytestmark = pytest.mark.filterwarnings(
    "ignore:The last digits may differ", "ignore:A resumed run may differ", "ignore:Resuming a stream"
)
WORKERS = GROUPS["workers"]


def cases(kind):
    pairs = [(group, name) for group in ("torch", "tf") for name in getattr(GROUPS[group], kind)]
    return pytest.mark.parametrize(("group", "name"), pairs)


@cases("once")
def test_a_run_comes_out_the_same(group, name, tmp_path):
    assert_same(play(run_scripts.SCRIPTS[name], tmp_path, framework=group), stored(group)[name])


@cases("resumed")
def test_a_resumed_run_comes_out_the_same(group, name, tmp_path):
    script = resumed_scripts.SCRIPTS[name]
    first = play(script, tmp_path, framework=group, first=True)
    assert_same(joined(first, play(script, tmp_path, framework=group)), stored(group)[f"resumed {name}"])


def resume(group, name, folder, **options):
    """The outcome of going on from a stored checkpoint in this process, and the record of that."""
    shutil.copytree(checkpoint(STORED, group, name), folder, dirs_exist_ok=True)
    return play(resumed_scripts.SCRIPTS[name], folder, **options), after_restart(stored(group)[f"resumed {name}"])


@cases("kept")
def test_a_stored_checkpoint_goes_on(group, name, tmp_path):
    assert_same(*resume(group, name, tmp_path))


@pytest.mark.parametrize("name", ["in_the_second_data_set", "with_a_validation_split", "between_epochs"])
def test_a_script_without_a_seed_takes_the_stored_splits_and_draws(name, tmp_path):
    assert_same(*resume("torch", name, tmp_path, seed=None))


def test_a_stored_checkpoint_of_two_goes_on_in_one_process(tmp_path):
    assert_same(*resume("workers", "in_evaluation_without_dropout", tmp_path))


@pytest.fixture(scope="module")
def launch(offline, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("workers")
    for name in WORKERS.kept:
        shutil.copytree(checkpoint(STORED, "workers", name), folder / f"stored {name}")
    script = Path(__file__).with_name("support") / "replay_on_workers.py"
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    done = offline(*torchrun, script, folder, check=False)
    files = [folder / f"{rank}.json" for rank in range(2)]
    return [json.loads(file.read_text()) if file.exists() else {} for file in files], done.stderr


@pytest.mark.parametrize(
    "key",
    [*WORKERS.once, *(f"resumed {name}" for name in WORKERS.resumed), *(f"stored {name}" for name in WORKERS.kept)],
)
def test_under_torchrun(launch, key):
    ranks, errors = launch
    assert all(key in outcomes for outcomes in ranks), errors[-8000:]
    first, second = (outcomes[key] for outcomes in ranks)
    # The release let each worker take its own passes of a loop. They now take those of one process.
    record = stored("torch" if key == "control_ops" else "workers")[key.replace("stored ", "resumed ")]
    assert_same(first, after_restart(record) if key.startswith("stored ") else record)
    assert (second["steps"], second["numbers"]) == (first["steps"], first["numbers"])
