"""Batch normalization with torch's constants, so that an architecture behaves alike on both frameworks."""

from keras import layers


def batch_norm(name: str, momentum: float = 0.9) -> layers.Layer:
    return layers.BatchNormalization(momentum=momentum, epsilon=1e-5, name=name)
