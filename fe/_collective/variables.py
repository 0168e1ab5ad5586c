"""What the variables of torchrun and of SLURM's srun say about this process."""

import os
import re
from typing import NamedTuple

_FIRST_HOST = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_RANGES = re.compile(r"\[(\w+)[^\]]*\]")


class Seat(NamedTuple):
    """A process's place in its job, and the address at which the job's processes meet."""

    rank: int
    size: int
    host: str
    port: int


def seat() -> Seat:
    """This process's seat. torchrun's variables come first, since srun may have started torchrun."""
    given = os.environ
    if "SLURM_STEP_NODELIST" in given and not {"RANK", "WORLD_SIZE"} <= given.keys():  # sbatch alone sets no step's.
        # Below the ports that Linux hands out, and other for each step that a job runs at the same time.
        port = 15000 + (int(given["SLURM_JOB_ID"]) * 17 + int(given.get("SLURM_STEP_ID", 0))) % 17000
        host = given.get("MASTER_ADDR") or first_host(given["SLURM_STEP_NODELIST"])
        size = given.get("SLURM_STEP_NUM_TASKS") or given["SLURM_NTASKS"]
        return Seat(int(given["SLURM_PROCID"]), int(size), host, int(given.get("MASTER_PORT") or port))
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        if name not in given:
            raise RuntimeError(
                f"Torchrun() is for a script that torchrun or srun has started, but {name} is not set. Run it as "
                "`torchrun --standalone --nproc-per-node=2 script.py`, or use fe.distribute.Ray, which starts its "
                "workers itself."
            )
    return Seat(int(given["RANK"]), int(given["WORLD_SIZE"]), given["MASTER_ADDR"], int(given["MASTER_PORT"]))


def first_host(nodes: str) -> str:
    """The first name in one of SLURM's lists, such as "gpu03" in "gpu[03-05,9],login1"."""
    return _RANGES.sub(r"\1", _FIRST_HOST.findall(nodes)[0])
