"""The Network of a TorchEstimator: plain calls of the user's modules and losses."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fe._collective import ALONE
from fe._core.errors import DataError, GraphError
from fe._plan.spec import OpSpec
from fe.backend._torch.handle import TorchHandle
from fe.distribute._tables.columns import LOSS, PREDICTION, Column, Layout
from fe.network import Network
from fe.op.tensorop import TensorOp
from fe.op.tensorop.model import ModelOp, UpdateOp

_BY_CLASS = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_BY_ELEMENT = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss, nn.KLDivLoss),
    *(nn.BCELoss, nn.BCEWithLogitsLoss, nn.SoftMarginLoss, nn.HingeEmbeddingLoss),
)
_AS_MODULES = {
    nn.functional.cross_entropy: nn.CrossEntropyLoss,
    nn.functional.nll_loss: nn.NLLLoss,
    nn.functional.mse_loss: nn.MSELoss,
    nn.functional.l1_loss: nn.L1Loss,
    nn.functional.smooth_l1_loss: nn.SmoothL1Loss,
    nn.functional.huber_loss: nn.HuberLoss,
    nn.functional.binary_cross_entropy: nn.BCELoss,
    nn.functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


def takes(function: Any, count: int) -> bool:
    """Whether `function` can be called with that many arguments, as far as can be told."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # It has no signature.
        pass
    return True


def make_losses(loss: Any, config: dict[str, Any], models: int) -> list[Any]:
    """One loss for each model, from the argument `loss`."""
    if isinstance(loss, type):
        loss = loss()
    elif callable(loss) and not isinstance(loss, nn.Module) and takes(loss, 1):
        loss = loss(config)
    losses = list(loss) if isinstance(loss, list | tuple) else [loss] * models
    losses = [item() if isinstance(item, type) else item for item in losses]
    if not all(map(callable, losses)):
        raise TypeError(
            f"loss takes a loss such as torch.nn.MSELoss(), its class, or a function of the config that returns one, "
            f"but got {loss!r}."
        )
    if len(losses) != models:
        raise ValueError(f"There are {len(losses)} losses for {models} model(s). Give one for all, or one for each.")
    return [_AS_MODULES[item]() if inspect.isfunction(item) and item in _AS_MODULES else item for item in losses]


class TableNetwork(Network):
    """Each model gets the features. The sum of their losses is minimized by those that have an optimizer.

    Attributes:
        predictions: The key of each model's output.
    """

    def __init__(self, models: Sequence[Any], losses: Sequence[Any], layout: Layout) -> None:
        self.predictions = [PREDICTION, *(f"{PREDICTION}_{number}" for number in range(1, len(models)))]
        ops: list[TensorOp] = [
            _Forward(model, layout.features, key) for model, key in zip(models, self.predictions, strict=True)
        ]
        if layout.label:
            ops.append(_Loss(losses, self.predictions, layout.label))
            ops += [UpdateOp(model, LOSS) for model in models if model.optimizer is not None]
        super().__init__(ops)
        self.runtime.narrows = False

    def get_loss_keys(self) -> set[str]:
        return {LOSS}


class _AsGiven(TorchHandle):
    """Passes each column on as one argument, in the type that was asked for."""

    def arrange(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs

    def _cast(self, value: Any) -> Any:
        return value

    def explain(self, inputs: Mapping[str, Any]) -> str | None:
        return None


def _typed(values: Any, column: Column) -> Any:
    return values.bfloat16() if column.dtype == "bfloat16" else values


class _Forward(ModelOp):
    def __init__(self, model: Any, features: Sequence[Column], output: str) -> None:
        if not takes(model.forward, len(features)):
            raise GraphError(
                f"The model gets one tensor for each feature column, {[column.name for column in features]}, but "
                f"{type(model).__name__}.forward{inspect.signature(model.forward)} does not take {len(features)}. "
                "Write `def forward(self, *columns)` and join them with `torch.cat(columns, dim=1)`, or put the "
                "features in one array column."
            )
        super().__init__(model, [column.key for column in features], output)
        self._features = list(features)

    def _prepare(self) -> None:
        self._handle = _AsGiven(self.model, self._handle.framework)

    def _split(self, output: Any) -> Sequence[Any]:
        return [output]

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        columns = list(map(_typed, data, self._features))
        try:
            return super().forward(columns, state)
        except Exception as error:
            given = (f"{c.name!r} as {c.dtype} {tuple(v.shape)}" for c, v in zip(self._features, columns, strict=True))
            error.add_note(f"The model was given {', '.join(given)}. feature_types and feature_shapes change that.")
            raise


class _Loss(TensorOp):
    def __init__(self, losses: Sequence[Any], predictions: Sequence[str], label: Column) -> None:
        super().__init__([label.key, *predictions], LOSS, mode="!infer")
        self._losses, self._label = list(losses), label

    def _prepare(self) -> None:
        self._placed = False

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        label, *predictions = data
        label, call = _typed(label, self._label), state["_scope"].call
        parts = []
        for loss, prediction in zip(self._losses, predictions, strict=True):
            if isinstance(loss, nn.Module) and not self._placed:
                loss.to(label.device)
            target = self._target(loss, prediction, label)
            parts.append(_as_share(loss(prediction, target).mean(), loss, target, call))
        self._placed = True
        return sum(parts[1:], parts[0])

    def _target(self, loss: Any, prediction: Any, label: Any) -> Any:
        """`label` as `loss` takes it. (N,) and (N, 1) are matched up, since broadcasting them is never meant."""
        if not torch.is_tensor(prediction):
            return label
        rows, name = len(label), self._label.name
        if isinstance(loss, _BY_CLASS) and label.shape != prediction.shape:
            classes = label.long()
            if label.is_floating_point() and (classes != label).any():
                raise DataError(f"The column {name!r} holds fractions, but {type(loss).__name__} takes class numbers.")
            wanted = (rows, *prediction.shape[2:])
            if classes.numel() == torch.Size(wanted).numel():
                return classes.reshape(wanted)
        elif label.numel() == prediction.numel() == rows:
            label = label.reshape(prediction.shape)
        if isinstance(loss, (*_BY_CLASS, *_BY_ELEMENT)) and label.shape != prediction.shape:
            raise DataError(
                f"The column {name!r} gives labels of shape {tuple(label.shape)}, which {type(loss).__name__} cannot "
                f"compare with the model's output of shape {tuple(prediction.shape)}. Change label_shape or the model."
            )
        return label.to(prediction.dtype) if isinstance(loss, _BY_ELEMENT) else label

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(prepare=self._prepare)


def _as_share(value: Any, loss: Any, target: Any, call: Any) -> Any:
    """Workers' losses are averaged by their sample counts. Scale one that is no plain mean so that this is exact."""
    reduction, weights = getattr(loss, "reduction", None), getattr(loss, "weight", None)
    by_class = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and not target.is_floating_point()
    weighted = by_class and reduction == "mean" and (weights is not None or loss.ignore_index != -100)
    if call.group is ALONE or not (weighted or reduction == "sum"):
        return value
    samples = torch.as_tensor(call.samples, dtype=torch.float32, device=value.device).reshape(())
    weight = torch.ones_like(samples)
    if weighted:
        counted = target[target != loss.ignore_index]
        weight = (weight * len(counted) if weights is None else weights[counted].sum().float()) * (samples > 0)
    all_samples, all_weight = call.group.all_reduce([samples, weight])
    factor = (weight / all_weight if weighted else weight) * all_samples / samples.clamp(min=1)
    # A share whose labels are all ignored has the mean 0 / 0.
    return torch.where(weight > 0, value, 0) * factor
