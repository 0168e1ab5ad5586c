"""Metrics: traces that score an epoch, exactly, whatever the batch size."""

from fe.trace.metric.classification import MCC, Accuracy, ConfusionMatrix, F1Score, Precision, Recall
from fe.trace.metric.detection import MeanAveragePrecision
from fe.trace.metric.diagnostic import Sensitivity, Specificity
from fe.trace.metric.metric import Metric
from fe.trace.metric.probability import AUC, CalibrationError
from fe.trace.metric.regression import MeanAbsoluteError
from fe.trace.metric.segmentation import Dice, HausdorffDistance
from fe.trace.metric.text import BleuScore, Perplexity
from fe.trace.metric.torch_metric import TorchMetric

__all__ = [
    "AUC",
    "MCC",
    "Accuracy",
    "BleuScore",
    "CalibrationError",
    "ConfusionMatrix",
    "Dice",
    "F1Score",
    "HausdorffDistance",
    "MeanAbsoluteError",
    "MeanAveragePrecision",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "Sensitivity",
    "Specificity",
    "TorchMetric",
]
