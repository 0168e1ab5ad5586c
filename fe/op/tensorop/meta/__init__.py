"""Control ops, which hold other TensorOps. They nest, pass gradients and may hold an UpdateOp."""

from fe.op.tensorop.meta.choice import OneOf, Sometimes
from fe.op.tensorop.meta.control import Fuse
from fe.op.tensorop.meta.loop import Repeat, While

__all__ = ["Fuse", "OneOf", "Repeat", "Sometimes", "While"]
