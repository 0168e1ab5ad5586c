import os

# Small models run faster on one thread, and test workers then do not compete for cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ["FE_HISTORY"] = "0"
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

import ipaddress
import socket

import pytest
from chance import fix_chance
from hypothesis import settings
from on_device import OnDevice

settings.register_profile("fe", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("fe")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "mps", "second"], help="run only torch's tests, on this device")


def pytest_configure(config):
    if device := config.getoption("--device"):
        config.pluginmanager.register(OnDevice(device))


def pytest_collectstart(collector):
    """What a module draws as it is imported is repeatable."""
    if isinstance(collector, pytest.Module):
        fix_chance(collector.nodeid)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    """So is what a shared fixture draws, whichever test asks for it first."""
    if fixturedef.scope != "function":
        fix_chance(fixturedef.argname)
    return (yield)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory, request):
    """No test inherits a seed, depends on chance, touches the user's data cache or looks up another host."""
    fix_chance(request.node.name)
    monkeypatch.setenv("FE_DATA_DIR", str(tmp_path_factory.mktemp("data")))
    look_up = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        try:
            local = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
        except ValueError:
            local = False
        if not local:
            raise socket.gaierror(socket.EAI_NONAME, f"the tests reach only loopback, not {host}")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


@pytest.fixture(params=["torch", "tf"])
def framework(request):
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI supplies all that the tests need, so there a skip is a failure, unless it is for want of a GPU."""
    report = yield
    if os.environ.get("FE_SKIP_ONLY_CUDA") and report.skipped and "CUDA" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"Only CUDA tests may skip here: {report.longrepr}"
    return report
