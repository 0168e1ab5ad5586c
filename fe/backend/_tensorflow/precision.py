"""A mixed-precision model's outputs as float32."""

from typing import Any

import tensorflow as tf

from fe.backend._framework import Tensor
from fe.backend._tensorflow import private
from fe.backend._tensorflow.masks import with_mask_of

_HALF = (tf.float16, tf.bfloat16)
_ACTIVATIONS = {"Sigmoid": tf.nn.sigmoid, "Softmax": tf.nn.softmax}
_KEEPING_ORDER = {"Cast", "ExpandDims", "Identity", "Reshape", "Squeeze"}


class Widener:
    """Listens to a model's ops, so that it can compute a last sigmoid or softmax again in float32.

    In half precision a sigmoid is exactly 1 from a logit of about 6, where a confident mistake would give no gradient.
    """

    def __init__(self) -> None:
        self._made: dict[int, tuple[Tensor, str, Tensor]] = {}

    def __call__(self, kind: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> Any:
        kind = tf.compat.as_str(kind)  # Eager ops give it as bytes or as text.
        if kind in _ACTIVATIONS and outputs[0].dtype in _HALF:
            self._made[id(outputs[0])] = outputs[0], kind, inputs[0]
        elif kind in _KEEPING_ORDER and id(inputs[0]) in self._made and outputs[0].dtype.is_floating:
            self._made[id(outputs[0])] = outputs[0], *self._made[id(inputs[0])][1:]
        return outputs

    def widen(self, value: Any) -> Any:
        """An output of the call that was listened to, with its mask and the logits that Keras's losses look for."""
        if id(value) not in self._made:
            half = isinstance(value, tf.Tensor) and value.dtype in _HALF
            return with_mask_of(value, tf.cast(value, tf.float32)) if half else value
        _, kind, logits = self._made[id(value)]
        logits = tf.cast(logits, tf.float32)
        if kind == "Softmax" and value.shape[-1] != logits.shape[-1]:
            return with_mask_of(value, tf.reshape(tf.nn.softmax(logits), tf.shape(value)))
        logits = tf.ensure_shape(tf.reshape(logits, tf.shape(value)), value.shape)
        wide = _ACTIVATIONS[kind](logits)
        setattr(wide, private.LOGITS, logits)
        return with_mask_of(value, wide)
