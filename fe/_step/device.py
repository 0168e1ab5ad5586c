"""Which device a Network runs on."""

from collections.abc import Sequence
from typing import Any

from fe.backend._framework import Framework
from fe.backend._handle import ModelHandle


class DeviceChoice:
    """The device that was asked for, or else that of the models, or else the one that the script has made current.

    Once a step has been taken, it no longer changes.
    """

    def __init__(self, asked: Any = None) -> None:
        self._asked = asked
        self._framework: Framework | None = None

    def __reduce__(self) -> Any:  # Another process has other devices.
        return type(self), (self._asked,)

    def apply(self, shared: Framework, handles: Sequence[ModelHandle]) -> tuple[Framework, bool]:
        """Bring the models to the device. Returns the framework on it, and whether that has just moved."""
        framework = self._framework
        if framework and framework.stays:
            wanted = framework.device
        elif self._asked is not None:
            wanted = shared.find_device(self._asked)
        else:
            wanted = next((handle.framework.device for handle in handles if handle.framework.stays), shared.device)
        moved = framework is not None and framework.device != wanted
        framework = self._framework = framework or shared.own()
        for handle in handles:
            handle.move_to(wanted)
        framework.go_to(wanted)
        framework.follow_seed()
        if self._asked is not None:
            self.hold(handles)
        return framework, moved

    def hold(self, handles: Sequence[ModelHandle]) -> None:
        """From now on, the Network and these models stay where they are, whichever device becomes current."""
        for framework in filter(None, (self._framework, *(handle.framework for handle in handles))):
            framework.stay()
