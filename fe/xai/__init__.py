"""Explain a model's predictions."""

from fe.xai.saliency import SaliencyNet

__all__ = ["SaliencyNet"]
