"""The train and eval modes of a torch model's modules. Frozen ones that the user has put into eval mode stay so."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from fe.backend._record import ModelRecord

_TRAINING = operator.attrgetter("training")


class _Mark:
    """Says that fe put a frozen module into eval mode. It shadows the module's `train`, and so `eval`, for one call.

    The flag alone cannot tell the user's `eval()` from the evaluation that ended an earlier run.
    """

    def __init__(self, module: Any) -> None:
        self._module = module

    def __call__(self, mode: bool = True) -> Any:
        vars(self._module).pop("train", None)
        return self._module.train(mode)

    def __reduce__(self) -> Any:  # A copy or a pickle of the model does not depend on fe.
        return functools.partial, (type(self._module).train, self._module)


def _is_marked(module: Any) -> bool:
    return isinstance(vars(module).get("train"), _Mark)


class Modes:
    """Reads and sets the modes of one model. It caches the model's structure."""

    def __init__(self, model: Any, record: ModelRecord) -> None:
        self._model, self._record = model, record
        self._named = dict(model.named_modules())
        self._modules = list(self._named.values())
        self._weights: dict[str, list[Any]] = {}

    def note(self) -> None:
        """Record the frozen modules that are in eval mode by the user's doing."""
        asleep = {name for name, module in self._named.items() if not (module.training or _is_marked(module))}
        self._record.kept_in_eval = {
            name: [inner for inner, _ in self._named[name].named_modules(prefix=name) if inner in asleep]
            for name in self._frozen()
            if name in asleep
        }

    def hold(self, training: bool) -> bool:
        """Whether each module has the mode that `set` would give it."""
        if not (training and (self._record.kept_in_eval or self._record.held)):
            return {*map(_TRAINING, self._modules)} == {training}
        in_eval = {*self._kept(), *(reference() for reference in self._record.held)}
        return all(module.training is (module not in in_eval) for module in self._modules)

    def set(self, training: bool) -> None:
        kept = self._kept()
        frozen = {module for name in self._frozen() for module in self._named[name].modules()}
        awake = [module for module in frozen - kept if training or module.training or _is_marked(module)]
        self._model.train(training)
        if training:
            for module in self._modules:  # Outermost first, since a module passes its mode on.
                if module in kept and module.training:
                    module.eval()
                    for inner in module.modules():
                        inner.training = inner not in kept
            for reference in self._record.held:
                reference().eval()
        for module in awake:
            own = vars(module).get("train")
            if not module.training and (own is None or getattr(own, "func", None) is type(module).train):
                vars(module)["train"] = _Mark(module)

    def snapshot(self) -> Callable[[], None]:
        """A function that puts the modes back as they are now."""
        before = [(module, module.training, _is_marked(module)) for module in self._modules]

        def restore() -> None:
            for module, training, marked in before:
                vars(module)["training"] = training
                if marked:
                    vars(module)["train"] = _Mark(module)
                elif _is_marked(module):
                    del vars(module)["train"]

        return restore

    def _frozen(self) -> list[str]:
        """The names of the modules that have weights, and none that trains."""
        if all(weight.requires_grad for weight in self._weights_of("")):
            return []
        return [name for name in self._named if self._is_frozen(name)]

    def _is_frozen(self, name: str) -> bool:
        weights = self._weights_of(name)
        return bool(weights) and not any(weight.requires_grad for weight in weights)

    def _weights_of(self, name: str) -> list[Any]:
        if name not in self._weights:
            self._weights[name] = list(self._named[name].parameters())
        return self._weights[name]

    def _kept(self) -> "frozenset[Any]":
        """The modules that stay in eval mode: those on record, as far as they are still frozen."""
        names: set[str] = set()
        for name, inner in self._record.kept_in_eval.items():
            if name not in names and name in self._named and self._is_frozen(name):
                names.update(inner)
        return frozenset(self._named[name] for name in names if name in self._named)
