"""Traces that show what a model looks at, and which samples and classes it finds hard."""

from fe.trace.xai.cam import EigenCAM, GradCAM
from fe.trace.xai.saliency import Saliency
from fe.trace.xai.trackers import InstanceTracker, LabelTracker

__all__ = ["EigenCAM", "GradCAM", "InstanceTracker", "LabelTracker", "Saliency"]
