"""NumpyOps that hold other NumpyOps, and decide for each sample whether and how often they run."""

from fe.op.numpyop.meta.cache import Cache
from fe.op.numpyop.meta.control import Fuse, OneOf, Repeat, Sometimes, While

__all__ = ["Cache", "Fuse", "OneOf", "Repeat", "Sometimes", "While"]
