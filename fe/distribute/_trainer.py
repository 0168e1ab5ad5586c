"""One run of Ray Train, which places, starts, watches and ends the workers.

Checkpoints and retries are fe's, which makes them the same as in one process.
"""

import dataclasses
import tempfile
from collections.abc import Mapping
from typing import Any

import ray
from ray import train
from ray.train.backend import Backend
from ray.train.v2.api import config
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from fe.distribute._worker import GRACE_SECONDS, Assignment, serve, wait_until_served


class NoRoom(Exception):
    """The cluster did not have the resources free within Ray Train's patience."""


def run_workers(assignment: Assignment, resources: Mapping[str, float], relay: Any) -> str:
    """Run a worker with `resources` for each rank. Returns how one died, or "" if none did."""
    never_again = config.FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
    with tempfile.TemporaryDirectory(prefix="fe-train-", ignore_cleanup_errors=True) as unused:
        settings: Any = config.RunConfig(
            storage_path=unused, failure_config=never_again, logging_config=config.LoggingConfig("ERROR")
        )
        scaling = config.ScalingConfig(
            num_workers=assignment.size, use_gpu=bool(resources.get("GPU")), resources_per_worker=dict(resources)
        )
        try:
            _Trainer(
                lambda: serve(assignment, train.get_context().get_world_rank(), relay),
                backend_config=_GraceConfig(relay),
                scaling_config=scaling,
                run_config=settings,
            ).fit()
        except train.ControllerError as error:
            cause = type(error.controller_failure).__name__
            if cause == "WorkerGroupStartupTimeoutError":
                raise NoRoom from error
            if cause != "WorkerGroupStartupFailedError":
                raise
            return str(error)
        except (train.TrainingFailedError, ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            return str(error)
    return ""


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Leaves out two that each start a process. One serves Ray Datasets, where fe loads its own data.

        The other asks, over HTTP, whichever dashboard it finds whether this run is alive, and ends the run if another
        Ray's says no. The caller gives the resources back in its place.
        """
        unwanted = ("DatasetsCallback", "PlacementGroupCleanerCallback")
        return [made for made in super()._create_default_callbacks() if type(made).__name__ not in unwanted]


class _Grace(Backend):
    """Lets the workers that outlive one close their traces, before Ray Train kills them."""

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        backend_config.relay.break_off.remote()
        waits = worker_group.execute_async(wait_until_served)
        ray.wait(waits, num_returns=len(waits), timeout=GRACE_SECONDS)


@dataclasses.dataclass
class _GraceConfig(train.BackendConfig):
    relay: Any

    @property
    def backend_cls(self) -> type[Backend]:
        return _Grace
