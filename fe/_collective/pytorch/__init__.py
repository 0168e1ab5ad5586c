"""A group on `torch.distributed`."""

from fe._collective.pytorch.group import TorchGroup

__all__ = ["TorchGroup"]
