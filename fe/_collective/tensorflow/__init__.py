"""A group on TensorFlow's collective ops."""

from fe._collective.tensorflow.group import TensorFlowGroup

__all__ = ["TensorFlowGroup"]
