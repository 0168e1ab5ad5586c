"""Run a script where only the loopback network exists, and end all its children with it.

Ray, Spark, torchrun and TensorFlow clusters listen on all interfaces or probe outside addresses, so the tests start
them only through here. `from isolation import offline` gives the fixture, which a module's fixtures can use too.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SUPPORT = Path(__file__).resolve().parent

# The first process of the namespace: it brings `lo` up, runs the command, and reaps orphans until that ends.
_INIT = """
import fcntl, os, socket, struct, sys
with socket.socket() as handle:
    fcntl.ioctl(handle, 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # SIOCSIFFLAGS: IFF_UP | IFF_RUNNING
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ)
while (ended := os.wait())[0] != child:
    pass
code = os.waitstatus_to_exitcode(ended[1])
sys.exit(code if code >= 0 else 128 - code)
"""


def _prefix():
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *as_root, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*unshare, sys.executable, "-S", "-c", _INIT]


@functools.cache
def obstacle():
    """Why this machine cannot isolate a process, or None."""
    if sys.platform != "linux" or not shutil.which("unshare"):
        return "it needs Linux and util-linux's unshare"
    trial = subprocess.run([*_prefix(), "true"], capture_output=True, text=True, check=False)
    return trial.stderr.strip() or "unshare failed" if trial.returncode else None


def run_offline(*arguments, timeout=1800, env=None, cwd=None, check=True):
    """Run `python *arguments` in new network and pid namespaces, with `fe` and the tests' modules importable.

    Returns the CompletedProcess, with text. In `env`, a value of None removes the variable.
    """
    if reason := obstacle():
        pytest.skip(f"No network namespace to run in: {reason}")
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="fe", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Ray then asks no cloud where it runs.
        settings = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(
                [str(SUPPORT.parents[1]), str(SUPPORT), *filter(None, [os.getenv("PYTHONPATH")])]
            ),
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": None,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "RES_OPTIONS": "attempts:0",
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_HOSTNAME": "localhost",
            **(env or {}),
        }
        # Files, since a pipe would stay open for as long as any descendant lives.
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            try:
                code = subprocess.run(
                    [*_prefix(), sys.executable, *map(str, arguments)],
                    env={name: value for name, value in settings.items() if value is not None},
                    cwd=cwd or home,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    timeout=timeout,
                    check=False,
                ).returncode
            except subprocess.TimeoutExpired:
                code = None
            out.seek(0), err.seek(0)
            done = subprocess.CompletedProcess(arguments, code, out.read(), err.read())
    if code is None or (check and code):
        ending = f"did not end in {timeout} s" if code is None else f"ended with status {code}"
        pytest.fail(f"{arguments} {ending}.\n{done.stdout[-4000:]}\n{done.stderr[-8000:]}", pytrace=False)
    return done


@pytest.fixture(scope="session")
def offline():
    """`run_offline`. The test is skipped where namespaces cannot be made."""
    if reason := obstacle():
        pytest.skip(f"No network namespace to run in: {reason}")
    return run_offline
