"""A group on `torch.distributed`."""

from fe._collective.pytorch.group import TorchGroup
from fe._collective.pytorch.launch import LaunchedGroup, follow

__all__ = ["LaunchedGroup", "TorchGroup", "follow"]
