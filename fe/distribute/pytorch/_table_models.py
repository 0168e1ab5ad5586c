"""A TorchEstimator's models and optimizers, in the form that `fe.build` and the strategies take."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fe._build import build, construct
from fe.backend._dispatch import handle_of


def bare(items: Sequence[Any]) -> Any:
    """A single item as itself, and several as a list."""
    return items[0] if len(items) == 1 else list(items)


def optimizers_of(models: Sequence[Any]) -> list[Any]:
    """The optimizers of built models, once each."""
    return list({id(model.optimizer): model.optimizer for model in models if model.optimizer is not None}.values())


class Blueprint:
    """Makes the models with their optimizers: once here, and again on each worker.

    `fe.build` asks for one model's optimizer at a time, whereas the user's function is given all the models. So `make`
    calls that, and keeps the optimizers until they are asked for.
    """

    def __init__(self, model: Any, optimizer: Any, config: dict[str, Any]) -> None:
        self._model, self._optimizer, self._config = model, optimizer, config
        self._made: list[Any] = []
        self.models: list[Any] = construct(self.make, False)
        self.install()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": [], "models": []}

    def install(self) -> None:
        """Build the models. It is done before each run, as another estimator may have been given the same module."""
        chosen = [made and functools.partial(self._optimizer_of, at) for at, made in enumerate(self._made)]
        names: list[Any] = [getattr(model, "model_name", None) for model in self.models]
        build(lambda: self.models, chosen, model_name=names)
        model_fn = self.make
        for model in self.models:
            handle_of(model).record.model_fn = model_fn

    def make(self) -> list[Any]:
        """The `model_fn`."""
        is_function = callable(self._model) and not isinstance(self._model, nn.Module)
        models = _listed(self._model(self._config) if is_function else self._model)
        if not models or not all(isinstance(model, nn.Module) for model in models):
            raise TypeError(
                "model takes a torch Module, or a function of the config that returns one or several, but "
                f"{'it returned' if is_function else 'got'} {bare(models)!r}."
            )
        weights = [id(weight) for model in models for weight in model.parameters()]
        if len(set(weights)) < len(weights) or len(set(map(id, models))) < len(models):
            raise ValueError("The models share weights. Make them one Module that returns several outputs.")
        for model in models:
            handle_of(model).move_to()
        self._made = [None] * len(models) if self._optimizer is None else _matched(models, self._optimizers(models))
        return models

    def _optimizer_of(self, position: int, _: Any) -> Any:
        return self._made[position]

    def _optimizers(self, models: list[Any]) -> list[Any]:
        given = self._optimizer
        if isinstance(given, torch.optim.Optimizer):
            return [_pointed_at(given, [weight for model in models for weight in model.parameters()])]
        is_function = callable(given) and not isinstance(given, type)
        optimizers = _listed(given(bare(models), self._config) if is_function else given)
        if not optimizers or not all(isinstance(optimizer, torch.optim.Optimizer) for optimizer in optimizers):
            raise TypeError(
                "optimizer takes a torch optimizer, or a function such as `lambda model, config: "
                f"torch.optim.Adam(model.parameters())`, but {'it returned' if is_function else 'got'} "
                f"{bare(optimizers)!r}."
            )
        return optimizers


def _listed(made: Any) -> list[Any]:
    return list(made) if isinstance(made, list | tuple) else [made]


def _weights(optimizer: Any) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


def _pointed_at(optimizer: Any, weights: list[Any]) -> Any:
    """`optimizer` if it trains any of `weights`. Otherwise one with its settings that trains them all."""
    if not _weights(optimizer).isdisjoint(map(id, weights)):
        return optimizer
    if len(optimizer.param_groups) > 1:
        raise ValueError(
            "The optimizer's parameter groups hold the weights of another model, so it is not clear which settings "
            "are for which weights. Pass a function that makes it: optimizer=lambda model, config: ..."
        )
    settings = {name: value for name, value in optimizer.param_groups[0].items() if not name.startswith("param")}
    accepted = inspect.signature(type(optimizer)).parameters
    twin = type(optimizer)(weights, **{name: value for name, value in settings.items() if name in accepted})
    twin.param_groups[0].update(settings)
    return twin


def _matched(models: list[Any], optimizers: list[Any]) -> list[Any]:
    """For each model, the optimizer that holds its weights, or None."""
    optimizers = list({id(optimizer): optimizer for optimizer in optimizers}.values())
    owned = [set(map(id, model.parameters())) for model in models]
    if any(not _weights(optimizer) <= set().union(*owned) for optimizer in optimizers):
        raise ValueError(
            "An optimizer holds weights that are in none of the models, and those would never be trained. Make it "
            "from the models that the function is given, and keep all that is to be learnt inside them."
        )
    found = [[optimizer for optimizer in optimizers if _weights(optimizer) & weights] for weights in owned]
    if any(len(own) > 1 for own in found):
        raise ValueError("A model's weights are in several optimizers. Give it one, with several parameter groups.")
    return [own[0] if own else None for own in found]
