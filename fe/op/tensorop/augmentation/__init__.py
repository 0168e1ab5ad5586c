"""Augmentations that mix the samples of a batch."""

from fe.op.tensorop.augmentation.mix import CutMixBatch, MixUpBatch

__all__ = ["CutMixBatch", "MixUpBatch"]
