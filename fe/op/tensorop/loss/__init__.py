"""Losses. Their inputs are the prediction and then the truth."""

from fe.op.tensorop.loss.classification import CrossEntropy
from fe.op.tensorop.loss.loss import LossOp
from fe.op.tensorop.loss.regression import MeanSquaredError

__all__ = ["CrossEntropy", "LossOp", "MeanSquaredError"]
