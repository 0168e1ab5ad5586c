"""One run of Ray Train, which places, starts, watches and ends the workers.

Checkpoints and retries are fe's, which makes them the same as in one process.
"""

import dataclasses
import tempfile
from collections.abc import Mapping
from typing import Any

import ray
from ray import train
from ray.actor import ActorHandle
from ray.train.backend import Backend
from ray.train.v2.api import config

from fe.distribute._ray_internals import STARTUP_FAILED, STARTUP_TIMEOUT, trainer_class
from fe.distribute._worker import GRACE_SECONDS, Assignment, serve, wait_until_served


class NoRoom(Exception):
    """The cluster did not have the resources free within Ray Train's patience."""


def run_workers(assignment: Assignment, resources: Mapping[str, float], relay: ActorHandle) -> str:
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
            trainer_class()(
                lambda: serve(assignment, train.get_context().get_world_rank(), relay),
                backend_config=_GraceConfig(relay),
                scaling_config=scaling,
                run_config=settings,
            ).fit()
        except train.ControllerError as error:
            cause = type(error.controller_failure).__name__
            if cause == STARTUP_TIMEOUT:
                raise NoRoom from error
            if cause != STARTUP_FAILED:
                raise
            return str(error)
        except (train.TrainingFailedError, ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            return str(error)
    return ""


class _Grace(Backend):
    """Lets the workers that outlive one close their traces, before Ray Train kills them."""

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        backend_config.relay.break_off.remote()
        waits = worker_group.execute_async(wait_until_served)
        ray.wait(waits, num_returns=len(waits), timeout=GRACE_SECONDS)


@dataclasses.dataclass
class _GraceConfig(train.BackendConfig):
    relay: ActorHandle

    @property
    def backend_cls(self) -> type[Backend]:
        return _Grace
