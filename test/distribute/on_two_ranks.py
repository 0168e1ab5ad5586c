"""One of two ranks' part of the torch scenarios. Usage: on_two_ranks.py FOLDER. A rank is killed in the first start."""

import os
import pickle
import sys
from pathlib import Path

import spread
import spread_checks
import spread_torch
import torch.distributed as dist

import fe

folder, rank, results = Path(sys.argv[1]), int(os.environ["RANK"]), {}


def setting(shard):
    return spread.Setting("torch", fe.distribute.Torchrun(shard=shard, timeout=200), folder, rank, dist.barrier)


try:
    results["killed", True] = spread_torch.killed(setting(True), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    for shard, table in ((False, spread_torch.ALIKE), (True, spread_torch.SHARDED), (False, spread_checks.CHECKS)):
        for name, scenario in table.items():
            results[name, shard] = scenario(setting(shard))
            dist.barrier()
finally:
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
