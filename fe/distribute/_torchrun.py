"""The strategy for a script that `torchrun` or `srun` has started several times."""

import datetime

from fe._core.errors import check_choice
from fe._engine.job import Job
from fe._engine.strategy import Strategy
from fe._plan.duration import as_seconds


class Torchrun(Strategy):
    """Makes each process of `torchrun --nproc-per-node=N script.py`, or of SLURM's `srun`, a worker of a torch Network.

    Every process must make the same calls of `fit`, `evaluate` and `test`. After each, all have the same weights,
    history and state of traces. A process group that the script has set up itself is used.

    Args:
        shard: Keep only a part of each torch model's weights, gradients and optimizer state on each worker.
        timeout: How long a worker may keep the others waiting: "30m", a timedelta, or seconds. The run then fails.
    """

    runs_script = True

    def __init__(self, *, shard: bool = False, timeout: str | float | datetime.timedelta = "30m") -> None:
        self.shard = check_choice("shard", shard, (True, False))
        self.timeout = as_seconds("timeout", timeout)

    def __repr__(self) -> str:
        return f"Torchrun(shard={self.shard}, timeout={self.timeout})"

    def launch(self, job: Job) -> None:
        if job.estimator.network.runtime.framework().name != "torch":
            raise TypeError("Torchrun runs torch models. For Keras, use fe.distribute.Ray or a tf.distribute strategy.")
        from fe._collective.pytorch import LaunchedGroup, follow

        follow(job.estimator.network.runtime.models())
        group = LaunchedGroup.from_environment(self.timeout)
        if group.size == 1:
            return job.run()
        with group.watching(self.timeout):
            job.run(group)
            outcome = group.broadcast(None if group.rank else job.outcome())
            if group.rank:
                job.adopt(outcome)
            group.gather(None)  # Adopting winds log files back, so rank 0 must not write more until that is done.
