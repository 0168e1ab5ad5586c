"""The Network of a TorchEstimator: plain calls of the user's modules and losses."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fe._core.errors import DataError, GraphError
from fe._plan.spec import SUM, OpSpec
from fe.backend._torch.handle import TorchHandle
from fe.distribute._tables.columns import LOSS, PREDICTION, Column, Layout
from fe.network import Network
from fe.op.tensorop import TensorOp
from fe.op.tensorop._counts import note_count
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.op.tensorop.model._weighing import Weighing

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
            keys = [f"{LOSS} of {key}" for key in self.predictions] if len(models) > 1 else [LOSS]
            ops += [_Loss(*parts, layout.label) for parts in zip(losses, self.predictions, keys, strict=True)]
            if len(models) > 1:
                ops.append(_Total(keys, LOSS, mode="!infer"))
            ops += [
                UpdateOp(model, key) for model, key in zip(models, keys, strict=True) if model.optimizer is not None
            ]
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


class _Joined(_AsGiven):
    """Passes the columns on side by side, as one argument."""

    def arrange(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [torch.cat([column if column.ndim > 1 else column[:, None] for column in inputs], 1)]


def _typed(values: Any, column: Column) -> Any:
    return values.bfloat16() if column.dtype == "bfloat16" else values


class _Forward(ModelOp):
    def __init__(self, model: Any, features: Sequence[Column], output: str) -> None:
        names, self._joins = [column.name for column in features], not takes(model.forward, len(features))
        if self._joins and not takes(model.forward, 1):
            raise GraphError(
                f"The model gets the feature columns {names} as one tensor or as one each, but "
                f"{type(model).__name__}.forward{inspect.signature(model.forward)} does not take 1 or {len(features)}. "
                "Write `def forward(self, x)` or `def forward(self, *columns)`."
            )
        if self._joins and len(types := {column.dtype for column in features}) > 1:
            raise GraphError(
                f"The model takes one tensor, which cannot hold the columns {names} as {sorted(map(str, types))}. "
                "Give one type in feature_types, or write `def forward(self, *columns)`."
            )
        super().__init__(model, [column.key for column in features], output)
        self._features = list(features)

    def _prepare(self) -> None:
        self._handle = (_Joined if self._joins else _AsGiven)(self.model, self._handle.framework)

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
    def __init__(self, loss: Any, prediction: str, output: str, label: Column) -> None:
        super().__init__([label.key, prediction], output, mode="!infer")
        self._loss, self._label = loss, label
        self.local = getattr(loss, "local", False) is True

    def _prepare(self) -> None:
        self._placed = False

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        loss, label, prediction = self._loss, _typed(data[0], self._label), data[1]
        if isinstance(loss, nn.Module) and not self._placed:
            loss.to(label.device)
        self._placed = True
        target = self._target(loss, prediction, label)
        value, count = loss(prediction, target).mean(), _count(loss, target)
        if count is not None:
            note_count(state, self.outputs[0], count)
        return torch.where(count > 0, value, 0) if torch.is_tensor(count) else value  # torch's mean of nothing is NaN.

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


def _count(loss: Any, target: Any) -> Any:
    """What `loss` is a mean over, as `note_count` takes it. None for the rows, and where that is not known."""
    reduction = getattr(loss, "reduction", None)
    if reduction == "sum":
        return SUM
    by_class = getattr(type(loss), "forward", None) in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
    if not (by_class and reduction == "mean") or target.is_floating_point():
        return None
    counted = target != loss.ignore_index
    weights = counted if loss.weight is None else loss.weight[target * counted] * counted
    return weights.sum(dtype=torch.float32)


class _Total(TensorOp):
    """The sum of several models' losses, which is only reported.

    Sums and means have no common count. If there are both, each worker scales its terms to be averaged by samples.
    """

    local = True

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        call = state["_scope"].call
        counts = [call.counts.get(key) for key in self.inputs]
        if call.group.replicas > 1 and len({count is SUM for count in counts}) > 1:
            note_count(state, LOSS, torch.ones((), device=data[0].device) * call.samples)
            weighings = [Weighing(call.framework, call.group, call.samples, count) for count in counts]
            factors = [torch.nan_to_num(each.share / each.sample_share) for each in weighings]
            data = [value * factor for value, factor in zip(data, factors, strict=True)]
        return sum(data[1:], data[0])
