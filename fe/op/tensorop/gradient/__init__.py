"""Ops that take gradients inside a step, in any mode."""

from fe.op.tensorop.gradient.gradient import FGSM, GradientOp, Watch

__all__ = ["FGSM", "GradientOp", "Watch"]
