"""Connect to Ray, or start one on this machine that contacts nothing outside it."""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType

from fe._core.cores import cpu_count
from fe._core.errors import warn
from fe._core.imports import require

_OURS = "fe_local"
"""A resource that marks a Ray which was started here."""
_HOMES = ("HOME", "USERPROFILE")
"""The variables that `~` stands for, the second on Windows."""


def import_ray(needed_by: str = "fe.distribute.Ray") -> ModuleType:
    """The module `ray`, or an error that says how to install it."""
    return require("ray", "ray", needed_by)


def is_ours() -> bool:
    """Whether the Ray that this process is connected to was started by `local_ray`."""
    return _OURS in import_ray().cluster_resources()


@contextmanager
def local_ray(cpus: int = 0, address: str | None = None) -> Iterator[None]:
    """During the block, this process is connected to Ray. If it already was, that Ray is used and left running.

    Args:
        cpus: The least number of CPUs that a new Ray is to offer, even if the machine has fewer cores.
        address: The cluster to connect to, in place of a new Ray.
    """
    ray = import_ray()
    if ray.is_initialized():
        if address and _differs(address, present := ray.get_runtime_context().gcs_address):
            warn(f"This process is connected to Ray at {present}, which is used. For {address}, call ray.shutdown().")
        yield
        return
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    with ExitStack() as stack:
        stack.enter_context(_hooks_kept())
        if address is not None:
            stack.callback(ray.shutdown)
            ray.init(address, **quiet)
        else:
            # Not the usual temporary folder, whose path may be too long for a socket's.
            parent = "/tmp" if os.access("/tmp", os.W_OK) else None
            scratch = stack.enter_context(tempfile.TemporaryDirectory(None, "fe", parent, ignore_cleanup_errors=True))
            stack.callback(ray.shutdown)
            home = dict.fromkeys(_HOMES, os.path.expanduser("~"))
            with _on_loopback(Path(scratch)):
                ray.init(
                    "local",
                    num_cpus=max(cpus, cpu_count()),
                    resources={"TPU": 0, _OURS: 1},  # Looking for TPUs asks a metadata service.
                    include_dashboard=False,
                    runtime_env={"env_vars": home},
                    **quiet,
                )
        yield


def _differs(address: str, present: str) -> bool:
    """Whether `address` surely names another Ray. A host name or "auto" may stand for the present one."""
    host = address.rpartition(":")[0]
    is_numeric = host.replace(".", "").isdigit() and not host.startswith("127.")
    return address != "auto" and (is_ours() or (is_numeric and address != present))


@contextmanager
def _on_loopback(scratch: Path) -> Iterator[None]:
    """The settings with which Ray's processes are to start."""
    # Even with usage statistics off, Ray asks the clouds' metadata services where it runs, unless HOME has this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    sources = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {
        **dict.fromkeys(_HOMES, str(scratch)),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.environ.get("PYTHONPATH") if sources[0] in sys.path[1:] else os.pathsep.join(sources),
        **_token_setting(),
        "RAY_ADDRESS": None,
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://none",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps Ray from looking for an outward address.
        "RAY_worker_niceness": "0",  # The workers are the training, which Ray would put behind all other programs.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    environment = {name: os.environ.get(name) for name in settings}
    try:
        _set_environment(settings)
        with _single_node():
            yield
    finally:
        _set_environment(environment)


@contextmanager
def _single_node() -> Iterator[None]:
    """Keep this process from looking for an outward address. It read the variable for that when it imported Ray.

    This is the one private name of Ray's that fe uses. If it moves, the start fails before anything is looked up.
    """
    from ray._private import ray_constants

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def _token_setting() -> dict[str, str]:
    """Ray reads its access token once in a process, so that must be made, and then found, under the real HOME."""
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys() or os.environ.get("RAY_AUTH_MODE") == "disabled":
        return {}
    usual = Path.home() / ".ray" / "auth_token"
    usual.parent.mkdir(exist_ok=True)
    with suppress(FileExistsError), open(usual, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(secrets.token_hex(32))
    return {"RAY_AUTH_TOKEN_PATH": str(usual)}


def _set_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def _hooks_kept() -> Iterator[None]:
    """`ray.init` takes over SIGTERM, uncaught exceptions and `breakpoint()`, and `ray.shutdown` gives none back."""
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    debugger = {"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT")}
    try:
        yield
    finally:
        sys.excepthook = hook
        _set_environment(debugger)
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
