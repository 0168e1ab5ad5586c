"""RayDP's `metrics_name` and `metrics_config`, as traces."""

from collections.abc import Mapping
from typing import Any

import torch

from fe._core.data import Data
from fe._core.errors import did_you_mean
from fe._core.imports import require
from fe.distribute._tables.columns import PREDICTION
from fe.trace.metric import TorchMetric


def make_metrics(names: Any, config: Mapping[str, Any], models: int) -> list[Any]:
    """The torchmetrics metrics that the two arguments describe."""
    given = [] if names is None else list(names) if isinstance(names, list | tuple) else [names]
    for name in config.keys() - {item for item in given if isinstance(item, str)}:
        raise ValueError(f"metrics_config has settings for {name!r}, which is not in metrics_name.")
    if not given:
        return []
    if models > 1:
        raise ValueError("metrics_name is for one model. For several, pass traces such as Accuracy('y', 'y_pred_1').")
    library, metrics = require("torchmetrics", "torchmetrics", "metrics_name"), []
    for item in given:
        if isinstance(item, str) and item not in library.__all__:
            raise ValueError(f"torchmetrics has no metric {item!r}.{did_you_mean(item, library.__all__)}")
        try:
            metrics.append(getattr(library, item)(**config.get(item, {})) if isinstance(item, str) else item)
        except (TypeError, ValueError) as error:
            error.add_note(f"The arguments of {item} go in metrics_config={{{item!r}: {{...}}}}.")
            raise
        if not isinstance(metrics[-1], library.Metric):
            raise TypeError(f"metrics_name takes names of torchmetrics' classes, or instances, but got {item!r}.")
    if len({type(metric) for metric in metrics}) < len(metrics):
        raise ValueError("Two of metrics_name would be logged under one name. Pass one as a TorchMetric in traces.")
    return metrics


class LabelMetric(TorchMetric):
    """Compares the output with the label, in training and in evaluation."""

    def __init__(self, metric: torch.nn.Module, label: str) -> None:
        super().__init__(metric, (PREDICTION, label), mode=("train", "eval"))
        self._classifies = type(metric).__module__.startswith("torchmetrics.classification")

    def on_batch_end(self, data: Data) -> None:
        prediction, label = (torch.as_tensor(data[key]) for key in self.inputs)
        is_class_number = label.numel() != prediction.numel() and label.numel() == len(label)
        if label.numel() == len(label):  # (N,) and (N, 1) are matched up, as for the loss.
            label = label.reshape(-1) if is_class_number else label.reshape(prediction.shape)
        if (self._classifies or is_class_number) and (label.long() == label).all():
            label = label.long()
        super().on_batch_end(Data(dict(zip(self.inputs, (prediction, label), strict=True))))
