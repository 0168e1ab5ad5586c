"""These tests need a device beside the CPU: `pytest --device=cuda`, or `--device=second` where there is none."""

import contextlib

import pytest


@pytest.fixture(autouse=True)
def device(request):
    if not request.config.getoption("--device"):
        pytest.skip("needs --device, for a CUDA device or the second one")
    from fe.util import get_device

    return get_device("torch")


@pytest.fixture
def second(device):
    if device.type != "gpu":
        pytest.skip("needs the second device, which plays what CUDA cannot")
    import second_device

    return second_device


@pytest.fixture
def no_waits(device):
    """A block in which the host must not wait for the device."""
    import torch

    @contextlib.contextmanager
    def on_cuda():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    @contextlib.contextmanager
    def on_second():
        from second_device import WAITS

        WAITS.clear()
        yield
        assert not WAITS

    if device.type == "mps":
        pytest.skip("needs a device with streams, as CUDA has")
    return on_cuda if device.type == "cuda" else on_second
