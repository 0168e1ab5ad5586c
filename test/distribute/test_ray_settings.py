"""Ray still reads the settings that fe gives it, which it would otherwise ignore silently. Nothing here starts Ray."""

import inspect
import re
from pathlib import Path

import pytest

from fe.distribute import _local_ray, _no_dashboard, _relay

ray = pytest.importorskip("ray")


def test_the_search_for_an_outward_address_heeds_the_constant():
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(ray._private.services.get_node_ip_address)


def test_ray_knows_each_variable():
    sources = "".join(map(inspect.getsource, (_local_ray, _no_dashboard, _relay)))
    names, home = set(re.findall(r'"(RAY_\w+)"', sources)), Path(ray.__file__).parent
    files = [file for folder in ("_private", "_common", "train") for file in (home / folder).rglob("*.py")]
    known = b"".join(file.read_bytes() for file in (*files, Path(ray._raylet.__file__)))
    # Ray's core adds the prefix to the names of its own settings, which are in lower case.
    assert len(names) > 10
    assert [name for name in names if (name if name.isupper() else name[4:]).encode() not in known] == []


def test_the_state_api_gives_up_quietly_at_the_address_that_leads_nowhere(monkeypatch):
    from ray.util.state import get_actor

    monkeypatch.setenv(_no_dashboard.VARIABLE, _no_dashboard.ADDRESS)
    monkeypatch.setattr("socket.socket", None)
    with pytest.raises(SystemExit):
        get_actor("0" * 32, address=_no_dashboard.ADDRESS)
