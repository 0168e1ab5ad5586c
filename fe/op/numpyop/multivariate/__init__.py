"""Ops that move an image together with its masks, boxes and keypoints."""

from fe.op.numpyop.multivariate.resize import LongestMaxSize, RandomScale, Resize, SmallestMaxSize

__all__ = ["LongestMaxSize", "RandomScale", "Resize", "SmallestMaxSize"]
