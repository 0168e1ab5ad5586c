"""Ray still has the private names that fe uses. Nothing here starts Ray."""

import inspect

import pytest

from fe.distribute import _ray_internals as internals

ray = pytest.importorskip("ray")


def test_init_reads_the_node_address():
    for name in internals.ON_LOOPBACK:
        assert f'"{name}"' in inspect.getsource(ray.init)


def test_the_search_for_an_outward_address_heeds_the_constant(monkeypatch):
    constants = ray._private.ray_constants
    monkeypatch.setattr(constants, "ENABLE_RAY_CLUSTER", True)
    with internals.single_node():
        assert constants.ENABLE_RAY_CLUSTER is False
    assert constants.ENABLE_RAY_CLUSTER is True
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(ray._private.services.get_node_ip_address)


def test_the_token_is_made_by_rays_own_function(monkeypatch):
    from ray._private.authentication import authentication_token_setup as setup

    inspect.signature(setup.ensure_token_if_auth_enabled).bind()
    calls = []
    monkeypatch.setattr(setup, "ensure_token_if_auth_enabled", lambda: calls.append("made"))
    internals.ensure_token()
    assert calls == ["made"]


def test_the_trainer_leaves_out_callbacks_that_ray_would_add(monkeypatch):
    trainer = internals.trainer_class()
    source = inspect.getsource(trainer.__base__._create_default_callbacks)
    assert all(f"{name}(" in source for name in internals.UNWANTED_CALLBACKS)
    assert "self._create_default_callbacks()" in inspect.getsource(trainer.__base__)
    made = [type(name, (), {})() for name in (*internals.UNWANTED_CALLBACKS, "Other")]
    monkeypatch.setattr(trainer.__base__, "_create_default_callbacks", lambda self: made)
    assert object.__new__(trainer)._create_default_callbacks() == made[-1:]


def test_the_errors_of_a_start_keep_their_names():
    from ray.train.v2._internal import exceptions

    for name in (internals.STARTUP_TIMEOUT, internals.STARTUP_FAILED):
        assert issubclass(getattr(exceptions, name), Exception)
