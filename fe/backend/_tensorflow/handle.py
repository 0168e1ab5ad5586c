"""A Keras model behind the model protocol."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fe._core.errors import GraphError
from fe._core.files import atomic_path
from fe._core.formats import check_format
from fe._core.nest import map_leaves
from fe.backend._framework import Tensor
from fe.backend._handle import ModelHandle
from fe.backend._tensorflow import masks, private
from fe.backend._tensorflow import optimizer as optimizers
from fe.backend._tensorflow.draws import listening
from fe.backend._tensorflow.penalties import listen_to, penalties_of
from fe.backend._tensorflow.precision import Widener

_OPTIMIZER_FORMAT = 1
_STEPS_OF_FIT = ("train_step", "compute_loss", "test_step")


@contextmanager
def compute_in(precision: str | None) -> Iterator[None]:
    """Make the layers that are constructed in the block compute in `precision`, if given."""
    before = keras.config.dtype_policy()
    if precision:
        keras.config.set_dtype_policy(f"mixed_{precision}")
    try:
        yield
    finally:
        if precision:
            keras.config.set_dtype_policy(before)


class KerasHandle(ModelHandle):
    suffix = ".weights.h5"

    def make_optimizer(self, optimizer_fn: Any) -> Any:
        example = "For a Keras model, optimizer_fn looks like: lambda: keras.optimizers.Adam(1e-3)"
        try:
            optimizer = keras.optimizers.get(optimizer_fn) if isinstance(optimizer_fn, str) else optimizer_fn()
        except TypeError as error:
            error.add_note(example)
            raise
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            raise TypeError(
                "fe scales the loss itself. Return the inner optimizer, and pass mixed_precision='float16'."
            )
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise TypeError(f"optimizer_fn returned {optimizer!r}, which is not a Keras optimizer. {example}")
        if optimizer.use_ema and not optimizer.ema_overwrite_frequency:
            raise ValueError(
                "Only Keras's own `fit` puts the average of use_ema=True into the model, so here it would do nothing. "
                "Leave it out, and give the Estimator the trace fe.trace.adapt.EMA(model)."
            )
        return optimizer

    def prepare_optimizer(self) -> None:
        for name in _STEPS_OF_FIT:
            method = getattr(self.model, name)
            if getattr(method, "__func__", method) is not getattr(keras.Model, name):
                raise GraphError(
                    f"Model {self.name!r} has its own {name}, which only Keras's `fit` and `evaluate` call. fe would "
                    "train it with the Network's ops instead. Write what it does as TensorOps, or with `add_loss` in "
                    f"`call`; then remove it, or set `{name} = keras.Model.{name}` in a subclass."
                )
        listen_to(self.model)
        self._build(self.optimizer)

    def build_optimizers(self) -> None:
        """Create the state of the optimizers of all epochs."""
        for optimizer in self.optimizers():
            self._build(optimizer)

    def _build(self, optimizer: Any) -> None:
        # A Keras optimizer is built only once, so it must know the frozen weights too, in case they are unfrozen.
        if self.built and not optimizer.built:
            with tf.init_scope():
                optimizer.build(weights := list(self.weights().values()))
            statistics = {id(weight) for weight in self.statistics()} if optimizer.use_ema else ()
            for at, weight in enumerate(weights):
                if id(weight) in statistics:  # Keras's `fit` averages only what is trained, so each is its own average.
                    private.moving_averages(optimizer)[at] = weight

    def _groups_of(self, optimizer: Any) -> list[dict[str, Any]]:
        return [optimizers.settings_of(optimizer)]

    def _layout_of(self, optimizer: Any) -> Any:
        settings = optimizers.settings_of(optimizer)
        slots = ("amsgrad", "centered", "momentum", "use_ema", "gradient_accumulation_steps")
        return [name for name in slots if settings.get(name)] + ["schedule"] * (
            not isinstance(settings.get("learning_rate"), float)
        )

    def _set_setting(self, optimizer: Any, group: int, key: str, value: Any) -> None:
        if not isinstance(value, str):  # A schedule is the script's in any case.
            setattr(optimizer, key, value)
            self.record.revision += 1

    def _sample(self, weight: Tensor, count: int) -> bytes:
        values = tf.reshape(self.read([weight])[0], [-1])
        return tf.cast(values[:: values.shape[0] // count + 1], tf.float64).numpy().tobytes()

    def get_lr(self) -> float:
        return float(self.optimizer.learning_rate.numpy())

    def set_lr(self, lr: float, weight_decay: float | None = None) -> None:
        optimizer = self.optimizer
        optimizer.learning_rate = lr
        if weight_decay is not None:
            optimizer.weight_decay = weight_decay

    def rates(self) -> Any:
        return self.get_lr(), self.optimizer.weight_decay

    def set_rates(self, rates: Any) -> None:
        self.set_lr(*rates)

    def apply(self, variables: Sequence[Tensor], gradients: Sequence[Tensor], condition: Any = True) -> None:
        optimizers.step(self.optimizer, variables, gradients, condition, self.record.tuning.fused_optimizers)

    @property
    def built(self) -> bool:
        # A model with no `build` method calls itself built before its layers have made their weights.
        return self.record.called or all(layer.built for layer in (self.model, *self.layers().values()))

    def move_to(self, device: Any = None) -> None:
        """TensorFlow creates variables on a GPU if there is one."""

    def float_type(self) -> str:
        return next((weight.dtype for weight in self.weights().values()), self.model.variable_dtype)

    def call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], training: bool, taps: Sequence[Any] = (), tape: Any = None
    ) -> tuple[Any, list[Any]]:
        if tape is not None:  # A tape watches by itself only the weights that were trainable when they were made.
            tape.watch([weight.value for weight in self.trainable() if not weight.value.trainable])
        if kwargs and not set(kwargs) <= {parameter.name for parameter in self.call_parameters()}:
            args, kwargs = [dict(kwargs)], {}  # The names are those of the model's inputs.
        tapped: dict[int, Any] = {}
        given, widener = masks.masks_in((args, kwargs)), Widener()
        with ExitStack() as stack:
            stack.callback(masks.attach, (args, kwargs), given)  # Attention layers take the masks off their inputs.
            if self.record.precision:
                stack.enter_context(listening(widener))
            for layer in {id(layer): layer for layer in taps}.values():
                stack.enter_context(_tapping(layer, tapped))
            stack.enter_context(compute_in(self.record.precision))  # Some layers are constructed in the first call.
            output = self.model(*args, **kwargs, training=training)
        self.record.called = True
        for layer in taps:
            if id(layer) not in tapped:
                raise GraphError(f"Model {self.name!r} did not call its layer {layer.name!r}, so that has no output.")
        output = map_leaves(widener.widen, output) if self.record.precision else output
        return output, [tapped[id(layer)] for layer in taps]

    def check_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        with tf.GradientTape() as tape:
            self.call(args, kwargs, training=False)
        values = [variable.value for variable in self.model.variables]
        tracked = {id(part) for value in values for part in (value, *getattr(value, "values", ()))}  # Mirrored too.
        if untracked := [variable.name for variable in tape.watched_variables() if id(variable) not in tracked]:
            raise GraphError(
                f"Model {self.name!r} uses trainable variables that Keras 3 does not track, so they would never be "
                f"trained or saved: {', '.join(untracked)}. Make them with `self.add_weight(...)` or `keras.Variable`, "
                "and keep layers as attributes of the model."
            )

    def call_parameters(self) -> Sequence[inspect.Parameter]:
        parameters = inspect.signature(self.model.call).parameters.values()
        return [p for p in parameters if p.name != "training" and (p.name != "mask" or p.default is p.empty)]

    def explain(self, inputs: Mapping[str, Any]) -> str | None:
        expected = [tuple(tensor.shape[1:]) for tensor in getattr(self.model, "inputs", None) or ()]
        for (key, value), wanted in zip(inputs.items(), expected, strict=False):
            shape = tuple(getattr(value, "shape", ()))
            if len(shape) > 3 and shape[1:] != wanted and (*shape[2:], shape[1]) == wanted:
                return (
                    f"{key!r} has shape {shape}, which is channels-first, but the model takes samples of shape "
                    f"{wanted}. In the Pipeline, use ExpandDims(axis=-1) for gray images, or remove ChannelTranspose."
                )
        return None

    def penalties(self) -> list[Tensor]:
        return penalties_of(self.model)

    def layers(self) -> dict[str, Any]:
        found: dict[str, Any] = {}

        def visit(parent: Any, prefix: str) -> None:
            for layer in private.all_layers(parent, include_self=False, recursive=False):
                found[layer.name if layer.name not in found else prefix + layer.name] = layer
                visit(layer, f"{prefix}{layer.name}/")

        visit(self.model, "")
        return found

    def _children(self) -> list[Any]:
        return list(self.model.layers)

    def freeze(self, layers: Sequence[Any]) -> Callable[[], None]:
        inner = [part for layer in layers for part in private.all_layers(layer)]
        flags = [(item, item.trainable) for item in (*inner, *(w for layer in layers for w in layer.weights))]
        for layer in layers:
            layer.trainable = False
        self.record.revision += 1

        def unfreeze() -> None:
            for item, flag in flags:  # Outermost first, since a layer passes its flag on to what it holds.
                item.trainable = flag
            self.record.revision += 1

        return unfreeze

    def weights(self) -> dict[str, Tensor]:
        owners: dict[int, str] = {}
        for name, layer in self.layers().items():  # Inner layers come later, and win.
            owners.update({id(weight): f"{name}/" for weight in layer.weights})
        named: dict[str, Tensor] = {}
        # `model.weights` keeps its order whichever layers are frozen.
        for weight in self.model.weights:
            if keras.backend.is_float_dtype(weight.dtype):
                stem = f"{owners.get(id(weight), '')}{weight.name}"
                named[next(name for n in range(len(named) + 1) if (name := f"{stem}_{n}") not in named)] = weight
        return named

    def trainable(self) -> list[Tensor]:
        return list(self.model.trainable_weights)

    def named_weights(self) -> dict[str, Tensor]:
        return {f"{position} ({weight.name})": weight for position, weight in enumerate(self.model.weights)}

    def _flagged(self) -> list[Any]:
        """Outermost first, since a layer passes its flag on to what it holds."""
        return [self.model, *self.layers().values(), *self.model.weights]

    def trainable_flags(self) -> list[bool]:
        return [item.trainable for item in self._flagged()]

    def set_trainable_flags(self, flags: Sequence[bool]) -> None:
        for item, flag in zip(self._flagged(), flags, strict=True):
            item.trainable = flag
        self.record.revision += 1

    def generators(self) -> list[Tensor]:
        return [variable for variable in self.model.variables if variable.name == private.seed_state_name()]

    def statistics(self) -> list[Tensor]:
        norms = [layer for layer in self.layers().values() if isinstance(layer, keras.layers.BatchNormalization)]
        return [weight for norm in norms if norm.built for weight in (norm.moving_mean, norm.moving_variance)]

    def variables(self) -> dict[str, Tensor]:
        # Keras numbers its automatic names per process, so only the position is stable.
        return {str(position): variable for position, variable in enumerate(self.model.variables)}

    def read(self, variables: Sequence[Tensor]) -> list[Tensor]:
        return [variable.value.read_value() for variable in variables]

    def assign(self, variables: Sequence[Tensor], values: Sequence[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def weights_state(self) -> Any:
        return self.read(self.model.variables)

    def load_weights_state(self, state: Any) -> None:
        self.assign(self.model.variables, state)

    def _optimizer_state(self, optimizer: Any) -> Any:
        settings = {key: value for key, value in optimizers.settings_of(optimizer).items() if key != "learning_rate"}
        return {"variables": self.read(optimizer.variables), **settings, "weight_decay": optimizer.weight_decay}

    def _load_optimizer_state(self, optimizer: Any, state: Any) -> None:
        values = state["variables"]
        if len(values) > len(optimizer.variables):  # Until it is built, it has only a step count and a rate.
            self._build(optimizer)
        self.assign(optimizer.variables[: len(values)], values)
        for key, value in optimizers.settings_of(optimizer).items():  # A trace may have changed a momentum.
            if key != "learning_rate" and not isinstance(value, str) and state.get(key, value) != value:
                setattr(optimizer, key, state[key])
        self.record.revision += 1

    def shortcuts(self) -> dict[str, bool]:
        fusable = any(optimizers.can_fuse(optimizer, self.trainable()) for optimizer in self.optimizers())
        return {**super().shortcuts(), "fused_optimizer": fusable and self.record.tuning.fused_optimizers}

    def fingerprint(self) -> tuple[Any, ...]:
        return getattr(self.model, "current_optimizer", None), self.trainable_flags()

    @contextmanager
    def _bare(self) -> Iterator[None]:
        """Keras saves and loads whatever it finds on the model, so take the optimizers off meanwhile."""
        attributes = vars(self.model)
        removed = {name: attributes.pop(name) for name in ("optimizer", "current_optimizer") if name in attributes}
        try:
            yield
        finally:
            attributes.update(removed)

    def _need_weights(self) -> None:
        if not (self.built or self.model.weights):
            raise ValueError(
                f"Keras model {self.name!r} has not created its weights yet. In model_fn, start it from a keras.Input, "
                "or call it once on an example."
            )

    def save(self, stem: Path, optimizer: bool, architecture: bool) -> list[Path]:
        self._need_weights()
        writers = {Path(f"{stem}{self.suffix}"): self.model.save_weights}
        if architecture:
            writers[Path(f"{stem}.keras")] = self.model.save
        if optimizer:
            from safetensors.numpy import save_file

            self._build(self.optimizer)
            values = {str(i): np.asarray(v.numpy(), order="C") for i, v in enumerate(self.optimizer.variables)}
            metadata = {"format_version": str(_OPTIMIZER_FORMAT)}
            writers[Path(f"{stem}_opt.safetensors")] = lambda path: save_file(values, path, metadata)
        with self._bare():
            for path, write in writers.items():
                with atomic_path(path) as temporary:
                    write(temporary)
        return list(writers)

    def load(self, path: Path, optimizer: bool) -> None:
        self._need_weights()
        with self._bare():
            self.model.load_weights(path)
        if optimizer:
            stem = path.name.removesuffix(self.suffix).removesuffix(".keras")
            self._load_optimizer(path.with_name(f"{stem}_opt.safetensors"))

    def _load_optimizer(self, path: Path) -> None:
        from safetensors import safe_open

        with safe_open(path, "np") as file:
            version = int((file.metadata() or {}).get("format_version", 0))
            check_format(path, "optimizer", version, _OPTIMIZER_FORMAT)
            values = [file.get_tensor(str(position)) for position in range(len(file.keys()))]
        self._build(self.optimizer)
        if [value.shape for value in values] != [tuple(variable.shape) for variable in self.optimizer.variables]:
            raise ValueError(f"{path} is not the state of a {type(self.optimizer).__name__} for this model.")
        self.assign(self.optimizer.variables, values)


@contextmanager
def _tapping(layer: Any, tapped: dict[int, Any]) -> Iterator[None]:
    """Record the output of `layer` during the block. Unlike a second Model, this works on subclassed models too."""
    if not isinstance(layer.call, _Tap):
        vars(layer)["call"] = _Tap(layer.call, vars(layer).get("call"))
    tap, thread = layer.call, threading.get_ident()
    tap.listeners[thread] = lambda output: tapped.update({id(layer): output})
    try:
        yield
    finally:
        del tap.listeners[thread]
        if not tap.listeners:
            del vars(layer)["call"]
            if tap.replaced is not None:
                vars(layer)["call"] = tap.replaced


class _Tap:
    """Stands in for a layer's `call`. Each replica of a strategy has a thread, and hears only its own calls."""

    def __init__(self, call: Callable[..., Any], replaced: Any) -> None:
        self._call, self.replaced = call, replaced
        self.listeners: dict[int, Callable[[Any], None]] = {}
        self.__signature__ = inspect.signature(call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self._call(*args, **kwargs)
        if listener := self.listeners.get(threading.get_ident()):
            listener(output)
        return output
