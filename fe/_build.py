"""`fe.build`: make models, and give them names and optimizers."""

import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from fe._core.errors import check_choice
from fe._core.files import PathLike
from fe._core.seeds import get_seed, host_rng_state, set_host_rng_state
from fe.backend._dispatch import MODULES, backend_module, framework_name, handle_of, loaded_frameworks
from fe.backend._framework import Framework
from fe.backend._handle import OPTIMIZERS, ModelHandle
from fe.backend._update import LossScaler
from fe.backend.training import load_model
from fe.schedule.schedule import EpochScheduler, RepeatScheduler, Scheduler, map_values

_unnamed = itertools.count()


def build(
    model_fn: Callable[[], Any],
    optimizer_fn: Any,
    weights_path: PathLike | Sequence[PathLike | None] | None = None,
    model_name: str | Sequence[str] | None = None,
    mixed_precision: bool | str = False,
) -> Any:
    """Make a model, or several, ready for a Network.

    The result is the torch Module or Keras Model itself, on the current GPU if any, with the attributes `model_name`,
    `optimizer`, `current_optimizer` and `mixed_precision`.

    Args:
        model_fn: A function or class that, called with no arguments, returns a model or a list of them.
        optimizer_fn: "adadelta", "adagrad", "adam", "adamax", "adamw", "rmsprop" or "sgd"; a function that returns an
            optimizer, given the parameters on torch and nothing on TensorFlow; a scheduler of those; or None for a
            model that is not trained. For several models, a list with one for each. A function whose parameter is
            called `named_parameters` is given a list of (name, weight) pairs, on either framework.
        weights_path: A `.pt` or `.weights.h5` file to start from. For several models, a list.
        model_name: The name in logs and file names: by default `model`, `model1` and so on. For several, a list.
        mixed_precision: "bfloat16", "float16" (with loss scaling), or True for float16 on a GPU and else bfloat16.
    """
    check_choice("mixed_precision", mixed_precision, (False, True, "bfloat16", "float16"))
    if not callable(model_fn) or (framework_name(model_fn) and not isinstance(model_fn, type)):
        raise TypeError("model_fn must be a function that makes the model, such as `LeNet` or `lambda: LeNet(...)`.")
    made = construct(model_fn, mixed_precision)
    models = list(made) if isinstance(made, list | tuple) else [made]
    if not models or not all(framework_name(model) for model in models):
        raise TypeError(f"model_fn must return a torch Module, a Keras Model or a list of them, but returned {made!r}.")
    settings = {"optimizer_fn": optimizer_fn, "weights_path": weights_path, "model_name": model_name}
    rows = zip(models, *(_one_each(name, value, len(models)) for name, value in settings.items()), strict=True)
    for position, (model, optimizer, path, name) in enumerate(rows):
        handle = handle_of(model)
        handle.move_to()
        record = handle.record
        record.model_fn, record.optimizer_fn, record.position = model_fn, optimizer, position
        record.endings = {}
        record.training = record.optimizer_mode = None
        if hasattr(model, "peft_config"):
            backend_module("torch", "frozen").take_in(handle)
        record.precision = _precision(mixed_precision, handle.framework)
        record.scaler = LossScaler(handle.framework) if record.precision == "float16" else None
        handle.attach(
            model_name=name or f"model{next(_unnamed) or ''}",
            mixed_precision=mixed_precision,
            optimizer=_make_optimizers(handle, optimizer),
        )
        record.named, record.built_mark = name is not None, handle.mark() if handle.built else None
        first = next(iter(handle.optimizers()), None)
        handle.select_optimizer(1)
        handle.attach(current_optimizer=model.current_optimizer or first)
        if path is not None:
            load_model(model, path)
    return models if len(models) > 1 else models[0]


def _precision(mixed_precision: bool | str, framework: Framework) -> str | None:
    if isinstance(mixed_precision, str):
        return mixed_precision
    return framework.half_precision() if mixed_precision else None


def construct(model_fn: Callable[[], Any], mixed_precision: bool | str) -> Any:
    """Call `model_fn` with every framework seeded and set to the right precision."""
    imported = [module for module in MODULES.values() if sys.modules.get(module)]
    before = host_rng_state()
    with ExitStack() as stack:
        for framework in loaded_frameworks():
            framework.follow_seed()
            stack.enter_context(framework.building(_precision(mixed_precision, framework)))
        made = model_fn()
    name = framework_name(made)
    if name and MODULES[name] not in imported and (get_seed() is not None or mixed_precision):
        # model_fn imported the framework itself, too late for the seed and the precision.
        set_host_rng_state(before)
        return construct(model_fn, mixed_precision)
    return made


def _one_each(argument: str, value: Any, count: int) -> list[Any]:
    if value is None:
        return [None] * count
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) != count:
        raise ValueError(f"model_fn returned {count} model(s), so {argument} needs {count}, but has {len(values)}.")
    return values


def _make_optimizers(handle: ModelHandle, optimizer_fn: Any) -> Any:
    """An optimizer, or a scheduler with a new optimizer for each of its entries."""
    if isinstance(optimizer_fn, EpochScheduler):
        return EpochScheduler({epoch: _make_optimizers(handle, fn) for epoch, fn in optimizer_fn.epoch_dict.items()})
    if isinstance(optimizer_fn, RepeatScheduler):
        return RepeatScheduler([_make_optimizers(handle, fn) for fn in optimizer_fn.repeat_list])
    if optimizer_fn is None or isinstance(optimizer_fn, Scheduler):
        return map_values(lambda fn: _make_optimizers(handle, fn), optimizer_fn)
    if isinstance(optimizer_fn, str):
        return handle.make_optimizer(check_choice("optimizer_fn", optimizer_fn.lower(), OPTIMIZERS))
    if not callable(optimizer_fn):
        raise TypeError(
            f"optimizer_fn must be a name such as 'adam', or a function that makes the optimizer, but got "
            f"{type(optimizer_fn).__name__}. Wrap it: `lambda params: ...` on torch, `lambda: ...` on TensorFlow."
        )
    if not _wants_names(optimizer_fn):
        return handle.make_optimizer(optimizer_fn)
    if handle.framework.name == "tf" and not handle.built:
        raise ValueError("named_parameters needs a Keras model that has its weights. Start it with a keras.Input.")
    named = list(handle.model.named_parameters() if handle.framework.name == "torch" else handle.weights().items())
    return handle.make_optimizer(lambda *_: optimizer_fn(named))


def _wants_names(optimizer_fn: Callable[..., Any]) -> bool:
    with suppress(ValueError):  # A function that is written in C may have no signature.
        return next(iter(inspect.signature(optimizer_fn).parameters), "") in ("named_parameters", "named_params")
    return False
