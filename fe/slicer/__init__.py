"""Run a Network on pieces of a batch, such as the windows of a large image, and join the results."""

from fe.slicer._run import forward_slicers, reverse_slicers
from fe.slicer.slicer import AxisSlicer, MeanUnslicer, Slicer
from fe.slicer.sliding import SlidingSlicer

__all__ = ["AxisSlicer", "MeanUnslicer", "Slicer", "SlidingSlicer", "forward_slicers", "reverse_slicers"]
