"""Run, differentiate, update, save and load a model of either framework."""

import errno
import itertools
import tempfile
from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.files import Location, PathLike, as_path, as_text, file_name, names_in
from fe._core.nest import map_leaves
from fe._core.previous import copy_file
from fe.backend._dispatch import framework_name, get_framework, handle_of
from fe.backend._framework import Framework, Tensor
from fe.backend._handle import ModelHandle

__all__ = ["feed_forward", "get_gradient", "get_lr", "load_model", "save_model", "set_lr", "update_model", "watch"]


def _framework_of(tensor: Any, function: str) -> Framework:
    name = framework_name(tensor)
    if name is None:
        raise TypeError(f"{function} needs a torch or TensorFlow tensor, but got {type(tensor).__name__}.")
    return get_framework(name)


def feed_forward(model: Any, *x: Any, training: bool = True) -> Any:
    """Call `model` on tensors or arrays. With `training=False`, dropout and batch norm act as in evaluation."""
    handle = handle_of(model)

    def convert(value: Any) -> Any:
        return handle.framework.to_tensor(value) if isinstance(value, np.ndarray) else value

    return handle.call(handle.arrange(map_leaves(convert, x)), {}, training)[0]


def watch(tensor: Tensor, tape: Any = None) -> Tensor:
    """`tensor`, such that gradients can be taken with respect to it. On TensorFlow, pass `state["tape"]`."""
    return _framework_of(tensor, "watch").watch(tensor, tape)


def get_gradient(
    target: Tensor, sources: Any, higher_order: bool = False, tape: Any = None, retain_graph: bool = True
) -> Any:
    """The gradient of the sum of `target`: one for one source, a list for several, None where there is no path.

    Args:
        target: The tensor to differentiate.
        sources: A tensor or a weight, or several. Inputs must have been watched.
        higher_order: Whether the gradient can itself be differentiated.
        tape: On TensorFlow, `state["tape"]`.
        retain_graph: On torch, whether further gradients can be taken through the same ops.
    """
    framework = _framework_of(target, "get_gradient")
    single = framework.is_tensor(sources)
    found = framework.gradients(target, [sources] if single else list(sources), tape, retain_graph, higher_order)
    return found[0] if single else found


def update_model(
    model: Any,
    gradients: Sequence[Tensor | None],
    defer: bool = False,
    deferred: MutableMapping[str, list[Callable[[], None]]] | None = None,
) -> None:
    """Take one optimizer step. Unlike UpdateOp, this neither checks, clips nor unscales the gradients.

    Args:
        model: A model from `fe.build`.
        gradients: One for each trainable weight, in the model's order.
        defer: Do not step yet, but add a function that does to `deferred`, under the model's name.
        deferred: Where to add it. A Network runs those in `state["deferred"]` at the end of the step.
    """
    handle = handle_of(model)
    variables, present = pair_gradients(handle.trainable(), gradients, handle.name)

    def step() -> None:
        handle.prepare_optimizer()
        handle.apply(variables, present)
        handle.record.updates.set(handle.record.updates.get() + 1)

    if not defer:
        step()
    elif deferred is None:
        raise ValueError("update_model(defer=True) needs somewhere to put the update: pass deferred=state['deferred'].")
    else:
        deferred.setdefault(handle.name, []).append(step)


def pair_gradients(
    variables: Sequence[Tensor], gradients: Sequence[Tensor | None], model_name: str
) -> tuple[list[Tensor], list[Tensor]]:
    """The variables that have a gradient, and those gradients."""
    if not isinstance(gradients, list | tuple) or len(gradients) != len(variables):
        found = len(gradients) if isinstance(gradients, list | tuple) else f"a {type(gradients).__name__}"
        raise ValueError(
            f"Model {model_name!r} has {len(variables)} trainable weights and needs a list with a gradient for each, "
            f"but got {found}. GradientOp(model=...) makes such a list."
        )
    has = [gradient is not None for gradient in gradients]
    return list(itertools.compress(variables, has)), list(itertools.compress(gradients, has))


def get_lr(model: Any) -> float:
    """The learning rate of the model's current optimizer. Of torch parameter groups, the one that started highest."""
    return handle_of(model).get_lr()


def set_lr(model: Any, lr: float, weight_decay: float | None = None) -> None:
    """Set the learning rate, and if given the weight decay, of the model's current optimizer.

    On torch, each goes to the parameter group in which it started highest, and the others keep their ratios to that.
    So a group without weight decay gets none, unless no group had any.
    """
    if not 0 <= float(lr) < float("inf"):
        raise ValueError(f"A learning rate must be finite and not negative, but got {lr}.")
    if weight_decay is not None and not 0 <= float(weight_decay) < float("inf"):
        raise ValueError(f"A weight decay must be finite and not negative, but got {weight_decay}.")
    handle_of(model).set_lr(float(lr), None if weight_decay is None else float(weight_decay))


def save_model(
    model: Any,
    save_dir: PathLike,
    model_name: str | None = None,
    save_optimizer: bool = False,
    save_architecture: bool = False,
) -> str:
    """Write the model's weights atomically, as `<name>.pt` or `<name>.weights.h5`, and return that path.

    Args:
        model: A model from `fe.build`.
        save_dir: The folder or URI, which is made if need be.
        model_name: The name of the file, without its suffix. By default the model's name.
        save_optimizer: Also write the current optimizer, as `<name>_opt.pt` or `<name>_opt.safetensors`.
        save_architecture: Also write a whole Keras model, as `<name>.keras`. torch has no such file.
    """
    handle = handle_of(model)
    stem = as_path(save_dir, "save_dir") / file_name(model_name or handle.name)
    with handle.eval_weights():
        return as_text(write_weights(handle, stem, save_optimizer, save_architecture)[0])


def write_weights(handle: ModelHandle, stem: Location, optimizer: bool, architecture: bool) -> Sequence[Location]:
    """`handle.save`, also to a URI."""
    if isinstance(stem, Path):
        return handle.save(stem, optimizer, architecture)
    with tempfile.TemporaryDirectory(prefix="fe-") as folder:
        paths = handle.save(Path(folder, stem.name), optimizer, architecture)
        for path in paths:
            copy_file(path, stem.with_name(path.name))
    return [stem.with_name(path.name) for path in paths]


def _read_weights(handle: ModelHandle, path: Location, optimizer: bool) -> None:
    """`handle.load`, also from a URI."""
    if isinstance(path, Path):
        return handle.load(path, optimizer)
    stem = path.name.removesuffix(handle.suffix).removesuffix(".keras")
    beside = [name for name in names_in(path.parent) if name.startswith(f"{stem}_opt.")] if optimizer else []
    with tempfile.TemporaryDirectory(prefix="fe-") as folder:
        for name in (path.name, *beside):
            copy_file(path.with_name(name), Path(folder, name))
        return handle.load(Path(folder, path.name), optimizer)


def load_model(model: Any, weights_path: PathLike, load_optimizer: bool = False) -> None:
    """Read weights, and if asked the optimizer beside them, into `model`. A file that does not fit changes nothing."""
    handle, path = handle_of(model), as_path(weights_path, "weights_path")
    if not path.is_file():
        whole = path.with_name(path.name + handle.suffix)
        hint = f" Did you mean {whole.name!r}?" if whole.is_file() else ""
        raise FileNotFoundError(errno.ENOENT, f"There is no weights file for model {handle.name!r}.{hint}", str(path))
    restore = handle.snapshot() if handle.built else None
    try:
        if handle.record.optimizer_mode:  # A file holds the weights of eval mode.
            handle.begin("eval")
        _read_weights(handle, path, load_optimizer)
    except Exception as error:
        if restore:
            restore()
        error.add_note(
            f"While loading {path} into model {handle.name!r}. It needs a {handle.suffix} file of that model."
        )
        raise
    handle.record.loaded_mark, handle.record.loaded_from = handle.mark(), str(path.absolute())
