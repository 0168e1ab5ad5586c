"""Losses. Their inputs are the prediction and then the truth."""

from fe.op.tensorop.loss.classification import CrossEntropy, FocalLoss, Hinge
from fe.op.tensorop.loss.loss import LossOp
from fe.op.tensorop.loss.regression import L1_Loss, MeanSquaredError
from fe.op.tensorop.loss.regularization import L2Regularization, L2Regularizaton, SuperLoss
from fe.op.tensorop.loss.segmentation import DiceLoss

__all__ = [
    "CrossEntropy",
    "DiceLoss",
    "FocalLoss",
    "Hinge",
    "L1_Loss",
    "L2Regularization",
    "L2Regularizaton",
    "LossOp",
    "MeanSquaredError",
    "SuperLoss",
]
