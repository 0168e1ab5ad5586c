"""The strategy for a script that `torchrun` has started several times."""

import datetime
import os

from fe._core.errors import check_choice
from fe._core.imports import require
from fe._engine.job import Job
from fe._engine.strategy import Strategy
from fe._plan.duration import as_seconds

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Torchrun(Strategy):
    """Makes each process of `torchrun --nproc-per-node=N script.py` one of N workers, for torch Networks.

    Every process must make the same calls of `fit`, `evaluate` and `test`. After each, all have the same weights,
    history and state of traces. A process group that the script has set up itself is used as it is.

    Args:
        shard: Keep only a part of each torch model's weights, gradients and optimizer state on each worker.
        timeout: How long a worker may keep the others waiting: "30m", a timedelta, or seconds. The run then fails.
    """

    def __init__(self, *, shard: bool = False, timeout: str | float | datetime.timedelta = "30m") -> None:
        self.shard = check_choice("shard", shard, (True, False))
        self.timeout = as_seconds("timeout", timeout)

    def __repr__(self) -> str:
        return f"Torchrun(shard={self.shard}, timeout={self.timeout})"

    def launch(self, job: Job) -> None:
        if job.estimator.network.runtime.framework().name != "torch":
            raise TypeError("Torchrun runs torch models. For Keras, use fe.distribute.Ray or a tf.distribute strategy.")
        distributed = require("torch.distributed", "torch", "fe.distribute.Torchrun")
        if not distributed.is_initialized() and (missing := [name for name in _VARIABLES if name not in os.environ]):
            raise RuntimeError(
                f"Torchrun() is for a script that torchrun has started, but {missing[0]} is not set. Run it as "
                "`torchrun --standalone --nproc-per-node=2 script.py`, or use fe.distribute.Ray, which starts its "
                "workers itself."
            )
        from fe._collective.pytorch import LaunchedGroup

        group = LaunchedGroup.from_environment(self.timeout)
        if group.size == 1:
            return job.run()
        job.run(group)
        outcome = group.broadcast(None if group.rank else job.outcome())
        if group.rank:
            job.adopt(outcome)
        group.gather(None)  # Adopting winds log files back, so rank 0 must not write more until that is done.
