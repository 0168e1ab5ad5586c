"""Metrics: traces that score an epoch, exactly, whatever the batch size."""

from fe.trace.metric.classification import Accuracy
from fe.trace.metric.metric import Metric

__all__ = ["Accuracy", "Metric"]
