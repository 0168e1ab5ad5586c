"""Numbers, weights, pictures and settings as the values of a summary."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

from fe.trace.io._events.pictures import to_png

_BUCKETS = 30


def scalar(tag: str, number: float) -> Summary.Value:
    return Summary.Value(tag=tag, simple_value=number)


def histogram(tag: str, array: np.ndarray) -> Summary.Value:
    """The histogram of the finite elements."""
    values = array[np.isfinite(array)].astype(np.float64)
    if not values.size:
        return Summary.Value(tag=tag, histo=HistogramProto(bucket_limit=[0.0], bucket=[0.0]))
    low, high = values.min(), values.max()
    edges = np.unique(np.linspace(low, high, _BUCKETS + 1))
    counts, limits = (np.histogram(values, edges)[0], edges[1:]) if low < high else ([values.size], edges)
    histo = HistogramProto(
        min=low,
        max=high,
        num=values.size,
        sum=values.sum(),
        sum_squares=np.square(values).sum(),
        bucket_limit=limits.tolist(),
        bucket=[float(count) for count in counts],
    )
    return Summary.Value(tag=tag, histo=histo)


def image(tag: str, picture: np.ndarray) -> Summary.Value:
    height, width, channels = picture.shape
    encoded = Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=to_png(picture))
    return Summary.Value(tag=tag, image=encoded)


def hyperparameters(settings: Mapping[str, Any], run_name: str) -> list[Summary.Value]:
    """`settings` holds bools, numbers and strings."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    return list(hparams_pb(dict(settings), trial_id=run_name).value)
