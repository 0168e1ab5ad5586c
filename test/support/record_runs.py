"""Record runs with the `fe` that Python finds, for `test/test_recorded_runs.py` to hold later code against.

    PYTHONPATH=<a checkout of the release> python test/support/record_runs.py test/stored "$(mktemp -d)" torch tf

The group `workers` is recorded with `python -m torch.distributed.run --master-addr=127.0.0.1 --nproc-per-node=2` in
place of `python`, in a network namespace of its own. Only the runs that the folder lacks are recorded, so delete a
record to make it anew. Those in `test/stored` are of release 0.1.0, commit ca7e383.
"""

import argparse
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import resumed_scripts
import run_scripts
from recording import joined, play

import fe


class Group(NamedTuple):
    """The names of the scripts that run once, of those that are resumed, and of those whose checkpoint is kept."""

    once: list[str]
    resumed: list[str]
    kept: list[str]


GROUPS = {
    "torch": Group(
        list(run_scripts.SCRIPTS),
        list(resumed_scripts.SCRIPTS),
        [
            "in_evaluation",
            "between_epochs",
            "after_epoch_begin",
            "in_the_second_data_set",
            "with_a_validation_split",
            "finished_and_extended",
            "two_models",
            "generator",
            "restartable_stream",
        ],
    ),
    "tf": Group(["evaluate_and_test_after_fit", "steps_per_execution", "control_ops"], ["in_training"], []),
    "workers": Group(
        [
            "shuffled",
            "built_in_random_ops",
            "validation_split",
            "removed_and_replaced",
            "several_data_sets",
            "batch_dataset",
            "generator",
            "steps_per_execution",
            "control_ops",
            "merged_gradients",
            "frozen_and_averaged",
            "plateau_and_early_stopping",
            "stop_in_train_on_batch_end",
            "stop_in_eval_on_batch_end",
        ],
        ["in_training", "in_evaluation_without_dropout", "finished_and_extended"],
        ["in_training", "in_evaluation_without_dropout"],
    ),
}


def settings(group):
    """The arguments of a `Run` of this group."""
    return {"strategy": fe.distribute.Torchrun()} if group == "workers" else {"framework": group}


def checkpoint(root, group, name):
    """The folder that the first start of a script left behind."""
    return root / "checkpoints" / f"{group}_{name}"


def _record_resumed(group, name, scratch, keep_in):
    script = resumed_scripts.SCRIPTS[name]
    first = play(script, scratch / name, first=True, **settings(group))
    if keep_in:
        shutil.rmtree(keep_in, ignore_errors=True)
        shutil.copytree(scratch / name, keep_in, ignore=shutil.ignore_patterns("*.lock"))
    second = play(script, scratch / name, **settings(group))
    unbroken = play(script, scratch / f"{name} unbroken", **settings(group))
    assert first["numbers"] != second["numbers"], f"The first start of {name} was not cut short."
    if unbroken["events"]:  # Only the first worker runs the Witness.
        assert len(second["events"]) < len(unbroken["events"]), f"The second start of {name} did not resume."
    assert {**second, "events": None} == {**unbroken, "events": None}, f"{name} does not end as an unbroken run."
    return joined(first, second)


def _record(group, root, scratch, writes):
    path = root / "runs" / f"{group}.json"
    records = json.loads(path.read_text()) if path.exists() else {}
    for name in GROUPS[group].once:
        if name not in records:
            records[name] = play(run_scripts.SCRIPTS[name], scratch / f"{name} once", **settings(group))
    for name in GROUPS[group].resumed:
        if f"resumed {name}" not in records:
            keep_in = checkpoint(root, group, name) if writes and name in GROUPS[group].kept else None
            records[f"resumed {name}"] = _record_resumed(group, name, scratch, keep_in)
    if writes:
        lines = (f"{json.dumps(name)}:{json.dumps(record, separators=(',', ':'))}" for name, record in records.items())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        print(f"{path} holds {len(records)} runs. The new ones are those of {Path(fe.__file__).parent}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where `runs/` and `checkpoints/` go")
    parser.add_argument("scratch", type=Path, help="an empty folder for the scripts' files, which all workers share")
    parser.add_argument("groups", nargs="+", choices=GROUPS)
    arguments = parser.parse_args()
    os.environ["FE_HISTORY"] = "0"
    for group in arguments.groups:
        _record(group, arguments.folder, arguments.scratch / group, writes=os.environ.get("RANK", "0") == "0")


if __name__ == "__main__":
    main()
