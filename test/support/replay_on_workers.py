"""Replay the recorded runs of two workers under torchrun, and leave each worker's outcomes in the given folder.

The folder holds a copy of each stored checkpoint, as `stored <name>`.
"""

import json
import os
import sys
from pathlib import Path

import resumed_scripts
import run_scripts
from record_runs import GROUPS, settings
from recording import joined, play


def outcomes(folder):
    group, options = GROUPS["workers"], settings("workers")
    for name in group.once:
        yield name, play(run_scripts.SCRIPTS[name], folder / name, **options)
    for name in group.resumed:
        script, key = resumed_scripts.SCRIPTS[name], f"resumed {name}"
        yield key, joined(play(script, folder / key, first=True, **options), play(script, folder / key, **options))
    for name in group.kept:
        yield f"stored {name}", play(resumed_scripts.SCRIPTS[name], folder / f"stored {name}", **options)


if __name__ == "__main__":
    folder, found = Path(sys.argv[1]), {}
    for name, outcome in outcomes(folder):
        found[name] = outcome
        (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(found))
