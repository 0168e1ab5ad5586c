"""All that fe uses of Ray's private names. Each has a test, which tells when a release of Ray has moved it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

ON_LOOPBACK = {"_node_ip_address": "127.0.0.1"}
"""The argument of `ray.init` with which a new Ray listens on loopback alone."""

UNWANTED_CALLBACKS = ("DatasetsCallback", "PlacementGroupCleanerCallback")
"""Two callbacks of Ray Train that each start a process. One serves Ray Datasets, where fe loads its own data.

The other asks, over HTTP, whichever dashboard it finds whether this run is alive, and ends the run if another Ray's
says no. The caller gives the resources back in its place.
"""

STARTUP_TIMEOUT, STARTUP_FAILED = "WorkerGroupStartupTimeoutError", "WorkerGroupStartupFailedError"
"""The names of the causes of a `ControllerError` whose workers did not start."""


@contextmanager
def single_node() -> Iterator[None]:
    """Keep this process from looking for an outward address. It read the variable for that when it imported Ray."""
    from ray._private import ray_constants

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def ensure_token() -> None:
    """Make Ray's access token, if it asks for one and there is none."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled()


def trainer_class() -> Any:
    """Ray Train's DataParallelTrainer, without the unwanted callbacks."""
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            made = super()._create_default_callbacks()
            return [callback for callback in made if type(callback).__name__ not in UNWANTED_CALLBACKS]

    return Trainer
