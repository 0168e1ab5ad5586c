"""`pytest --device=...`: torch's tests on a GPU, where TensorFlow, Ray and typst need not be installed."""

import re
import sys

import pytest

ABSENT = ("tensorflow", "keras", "ray", "typst")
_MISSING = re.compile(rf"ModuleNotFoundError: (?:import of |No module named '|.* needs )({'|'.join(ABSENT)})\b")


class OnDevice:
    """Makes the device fe's default, makes those libraries unimportable, and leaves out the tests that need them."""

    def __init__(self, device):
        sys.modules.update(dict.fromkeys(ABSENT))
        import torch

        from fe.backend._dispatch import get_framework

        self.device, framework = device, get_framework("torch")
        if device == "second":
            import second_device  # noqa: F401
        try:
            framework.device = framework.find_device("gpu" if device == "second" else device)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        framework.num_gpus, framework.asynchronous = max(framework.num_gpus, 1), True
        torch.backends.cudnn.allow_tf32 = False  # Expected values are those of float32.

    def pytest_collection_modifyitems(self, config, items):
        def is_left_out(item):
            values = item.callspec.params.values() if hasattr(item, "callspec") else ()
            limits = ["host_only", *["needs_real_device"] * (self.device == "second")]
            return any(map(item.get_closest_marker, limits)) or any(v == "tf" for v in values if isinstance(v, str))

        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        return _skipped_if_absent((yield), collector)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        return _skipped_if_absent((yield), item)


def _skipped_if_absent(report, node):
    if report.failed and (missing := _MISSING.search(str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {missing[1]}")
    return report
