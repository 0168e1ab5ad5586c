"""The actor that runs Ray Train, and carries messages between its workers and the caller.

Ray Train places, starts, watches and ends the workers. Its own channel, `report`, is polled and goes one way, so what
they print, and the signals that the caller receives, go through here. Checkpoints and retries are fe's, which makes
them the same as in one process. As an actor, this can give Ray Train its settings without changing the caller's.
"""

import collections
import tempfile
import threading
from collections.abc import Mapping
from typing import Any

import ray

from fe.distribute._worker import Assignment, Letter, Orders, serve

_SETTINGS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_V2_ENABLED": "1",
}


def start_relay(environment: Mapping[str, str]) -> Any:
    """A Relay beside the caller. Ray Train's processes and the workers inherit `environment` from it."""
    context = ray.get_runtime_context()
    # Without RAY_ADDRESS, Ray Train's watchdog asks whichever cluster it finds whether this run is still alive.
    settings = {**_SETTINGS, "RAY_ADDRESS": context.gcs_address, **environment}
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(context.get_node_id(), soft=True)
    options = {"num_cpus": 0, "max_concurrency": 2, "scheduling_strategy": here, "runtime_env": {"env_vars": settings}}
    return ray.remote(Relay).options(**options).remote()


class Relay:
    """One thread waits in `train`, and the other answers the workers and the caller."""

    def __init__(self) -> None:
        self._letters: collections.deque[Letter] = collections.deque()
        self._orders = Orders()
        self._arrived: dict[int, object] = {}
        self._meetings: dict[int, list[object]] = {}
        self._abandoned = False
        self._lock = threading.Lock()

    def train(self, assignment: Assignment, resources: Mapping[str, float]) -> str:
        """Run a worker with `resources` for each rank. Returns how one died, or "" if none did."""
        from ray import train
        from ray.train.v2.api import config
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        relay = ray.get_runtime_context().current_actor
        scaling = config.ScalingConfig(
            num_workers=assignment.size, use_gpu=bool(resources.get("GPU")), resources_per_worker=dict(resources)
        )
        never_again = config.FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
        while not self._abandoned:
            with tempfile.TemporaryDirectory(prefix="fe-train-", ignore_cleanup_errors=True) as unused:
                trainer = DataParallelTrainer(
                    lambda: serve(assignment, train.get_context().get_world_rank(), relay),
                    scaling_config=scaling,
                    run_config=config.RunConfig(  # type: ignore[arg-type]
                        storage_path=unused, failure_config=never_again, logging_config=config.LoggingConfig("ERROR")
                    ),
                )
                try:
                    trainer.fit()
                except train.TrainingFailedError as error:
                    cause = type(getattr(error, "controller_failure", None)).__name__
                    if cause == "WorkerGroupStartupTimeoutError":  # The cluster has no room yet.
                        continue
                    if isinstance(error, train.ControllerError) and cause != "WorkerGroupStartupFailedError":
                        raise
                    return str(error)
            break
        return ""

    def answer_worker(self, rank: int, size: int, letters: list[Letter]) -> Orders | None:
        """Take a worker's letters. Returns its orders, or None if it is to end at once."""
        with self._lock:
            for kind, content in letters:
                if kind == "meet":
                    self._arrived[rank] = content
                else:
                    self._letters.append((kind, content))
            if len(self._arrived) == size:
                values = [self._arrived.pop(sender) for sender in range(size)]
                self._meetings = dict(enumerate([values] * size))
            return None if self._abandoned else self._orders._replace(meeting=self._meetings.pop(rank, None))

    def answer_caller(self, orders: Orders) -> list[Letter]:
        """Take the orders for all workers. Returns their letters so far."""
        self._orders = orders
        return [self._letters.popleft() for _ in range(len(self._letters))]

    def abandon(self) -> None:
        """End the workers, or start none."""
        self._abandoned = True
