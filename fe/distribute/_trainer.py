"""One run of Ray Train, which places, starts, watches and ends the workers.

Checkpoints and retries are fe's, which makes them the same as in one process.
"""

import dataclasses
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import ray
import ray.train
from ray.actor import ActorHandle
from ray.train.backend import Backend
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer  # Ray's reference lists it under this name.

from fe._collective.watch import GRACE_SECONDS
from fe.distribute._worker import Assignment, serve, wait_until_served

train: Any = ray.train  # Type checkers see the classes of its first version.

_WAITED_SECONDS = 10
"""A start that fails sooner than this has not been waiting for resources."""


class NoRoom(Exception):
    """The cluster did not have the resources free within Ray Train's patience."""


def run_workers(assignment: Assignment, resources: Mapping[str, float], relay: ActorHandle) -> str:
    """Run a worker with `resources` for each rank. Returns how one died, or "" if none did."""
    # Ray Train knows which failures of a start are worth a second try, such as the loss of a node.
    failures = train.FailureConfig(max_failures=0, controller_failure_limit=1, max_preemption_failures=0)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="fe-train-", ignore_cleanup_errors=True) as unused:
        settings = train.RunConfig(
            storage_path=unused, failure_config=failures, logging_config=train.LoggingConfig("ERROR")
        )
        scaling = train.ScalingConfig(
            num_workers=assignment.size, use_gpu=bool(resources.get("GPU")), resources_per_worker=dict(resources)
        )
        try:
            DataParallelTrainer(
                lambda: serve(assignment, train.get_context().get_world_rank(), relay),
                backend_config=_GraceConfig(relay),
                scaling_config=scaling,
                run_config=settings,
            ).fit()
        except train.ControllerError as error:
            if time.monotonic() - began < _WAITED_SECONDS:
                raise
            if not _has_room(assignment.size, resources):
                raise NoRoom from error
            return str(error)
        except (train.TrainingFailedError, ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            return str(error)
    return ""


def _has_room(size: int, resources: Mapping[str, float]) -> bool:
    places = ray.util.placement_group([dict(resources)] * size)
    try:
        return places.wait(_WAITED_SECONDS)
    finally:
        ray.util.remove_placement_group(places)


class _Grace(Backend):
    """Lets the workers that outlive one close their traces, before Ray Train kills them."""

    share_cuda_visible_devices = True

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        backend_config.relay.break_off.remote()
        waits = worker_group.execute_async(wait_until_served)
        ray.wait(waits, num_returns=len(waits), timeout=GRACE_SECONDS)


@dataclasses.dataclass
class _GraceConfig(ray.train.BackendConfig):
    relay: ActorHandle

    @property
    def backend_cls(self) -> type[Backend]:
        return _Grace
