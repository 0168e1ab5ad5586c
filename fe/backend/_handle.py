"""The protocol for working with a model, and the state that fe keeps beside each one."""

import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fe._core.errors import did_you_mean
from fe.backend._dispatch import is_distributed
from fe.backend._framework import Framework, Tensor
from fe.backend._record import ModelRecord, record_of
from fe.schedule.schedule import all_values, current_value

OPTIMIZERS = ("adadelta", "adagrad", "adam", "adamax", "adamw", "rmsprop", "sgd")


class ModelHandle(ABC):
    """A framework-neutral view of a native model. It caches the model's structure, so make one per epoch."""

    suffix: str
    """How the name of a weights file ends."""

    def __init__(self, model: Any, framework: Framework) -> None:
        self.record = record_of(model, framework.name, lambda: ModelRecord((own := framework.own()).slot(0), own))
        self.model, self.framework = model, self.record.framework

    def __reduce__(self) -> Any:
        return type(self), (self.model, self.framework)

    @property
    def name(self) -> str:
        return getattr(self.model, "model_name", type(self.model).__name__)

    def attach(self, **attributes: Any) -> None:
        """Set attributes on the model without the framework taking them for parts of it."""
        for name, value in attributes.items():
            object.__setattr__(self.model, name, value)

    # Optimizers

    @property
    def optimizer(self) -> Any:
        """The optimizer of the current epoch."""
        optimizer = getattr(self.model, "current_optimizer", None)
        if optimizer is None:
            raise ValueError(
                f"Model {self.name!r} has no optimizer here. Give fe.build an optimizer_fn, such as 'adam'; "
                "if that is a scheduler, it needs a value for every epoch in which the model is trained."
            )
        return optimizer

    def optimizers(self) -> list[Any]:
        """The optimizers of all epochs."""
        return all_values([getattr(self.model, "optimizer", None)])

    def select_optimizer(self, epoch: int) -> None:
        """Point `current_optimizer` at the one for `epoch`."""
        self.attach(current_optimizer=current_value(getattr(self.model, "optimizer", None), epoch))

    @abstractmethod
    def make_optimizer(self, optimizer_fn: Any) -> Any:
        """An optimizer from one of `OPTIMIZERS` or from the user's function."""

    @abstractmethod
    def prepare_optimizer(self) -> None:
        """Create, outside any compiled step, whatever the current optimizer cannot create inside one."""

    def untrained(self, updated: Sequence["ModelHandle"]) -> str | None:
        """Why weights that look as if they were trained will not be, if so. `updated` are all the trained models."""
        return None

    def optimizer_settings(self) -> dict[str, Any]:
        """The arguments of the optimizers as they are now, under names such as "optimizer: lr of group 2"."""
        found = {name: value for name, (_, _, _, value) in self._settings().items()}
        for title, optimizer in self._titled_optimizers().items():
            found[f"{title} layout"] = self._layout_of(optimizer)
        return found

    def groups(self, optimizer: Any) -> list[tuple[dict[str, Any], list[Tensor]]]:
        """The present settings and the weights of each parameter group. On Keras, all weights are one group."""
        listed = getattr(optimizer, "param_groups", None)
        weights = [group["params"] for group in listed] if listed else [list(self.weights().values())]
        return list(zip(self._groups_of(optimizer), weights, strict=True))

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        """Go to some of what `optimizer_settings` returned."""
        for name, (optimizer, group, key, _) in self._settings().items():
            if name in settings:
                self._set_setting(optimizer, group, key, settings[name])

    def _titled_optimizers(self) -> dict[str, Any]:
        return {"optimizer" + f" {n}" * (n > 1): optimizer for n, optimizer in enumerate(self.optimizers(), 1)}

    def _settings(self) -> dict[str, tuple[Any, int, str, Any]]:
        found: dict[str, tuple[Any, int, str, Any]] = {}
        for title, optimizer in self._titled_optimizers().items():
            for at, group in enumerate(groups := self._groups_of(optimizer)):
                where = f" of group {at + 1}" * (len(groups) > 1)
                found |= {f"{title}: {key}{where}": (optimizer, at, key, value) for key, value in group.items()}
        return found

    @abstractmethod
    def _groups_of(self, optimizer: Any) -> list[dict[str, Any]]:
        """The settings of each parameter group that bear on the numbers."""

    @abstractmethod
    def _layout_of(self, optimizer: Any) -> Any:
        """What, besides its class, decides whether an optimizer can take another's state."""

    @abstractmethod
    def _set_setting(self, optimizer: Any, group: int, key: str, value: Any) -> None: ...

    @abstractmethod
    def get_lr(self) -> float:
        """The rate of the current optimizer: of several parameter groups, that of the one that started highest."""

    @abstractmethod
    def set_lr(self, lr: float, weight_decay: float | None = None) -> None:
        """Set what `get_lr` returns. Parameter groups keep their ratios."""

    def join_schedule(self) -> None:
        """Give the parameter groups that were added under a schedule the rates that it would have brought them to."""
        return None

    @abstractmethod
    def rates(self) -> Any:
        """The settings of the current optimizer that a schedule may change, as plain data."""

    @abstractmethod
    def set_rates(self, rates: Any) -> None:
        """Go to what `rates` returned."""

    @abstractmethod
    def apply(self, variables: Sequence[Tensor], gradients: Sequence[Tensor], condition: Any = True) -> None:
        """Take one optimizer step, if `condition` holds."""

    # Modes

    def begin(self, mode: str) -> None:
        """Put the model into `mode`, and its optimizer if that has `train` and `eval`, as schedule-free ones do."""
        training = mode == "train"
        self._set_training(training)
        self.record.training = training
        current = getattr(self.model, "current_optimizer", None)
        places = [place for place, optimizer in enumerate(self.optimizers()) if optimizer is current]
        self._switch_optimizer((places[0], training) if places and _has_modes(current) else None)

    def note_modes(self) -> None:
        """At the start of a run, take note of the frozen layers that are in eval mode, which then stay so."""
        return None

    def keep_in_eval(self, layers: Mapping[str, list[str]]) -> None:
        """Take over what `note_modes` recorded of another copy of the model."""
        return None

    def _set_training(self, training: bool) -> None:
        """Set the mode of the layers, where the framework keeps one."""
        return None

    def _switch_optimizer(self, wanted: tuple[int, bool] | None) -> None:
        """Go to an `optimizer_mode`. An optimizer leaves train mode before another takes over."""
        record, before = self.record, self.record.optimizer_mode
        if wanted == before:
            return
        if before and before[1]:
            self.optimizers()[before[0]].eval()
            record.optimizer_mode = before[0], False
        if wanted and wanted != record.optimizer_mode:
            optimizer = self.optimizers()[wanted[0]]
            optimizer.train() if wanted[1] else optimizer.eval()
            record.optimizer_mode = wanted

    @contextmanager
    def eval_weights(self) -> Iterator[None]:
        """During the block, the model has the weights that its optimizer evaluates. Training then goes on exactly."""
        if not (self.record.optimizer_mode and self.record.optimizer_mode[1]):
            yield
            return
        restore = self.snapshot()
        try:
            self._switch_optimizer(None)
            yield
        finally:
            restore()

    # The forward pass

    @property
    @abstractmethod
    def built(self) -> bool:
        """Whether the weights exist. Some models create them in their first call."""

    @abstractmethod
    def move_to(self, device: Any = None) -> None:
        """Move to `device` with the optimizers. None puts the weights, wherever they are, on the model's device."""

    @abstractmethod
    def float_type(self) -> str:
        """The dtype of the weights."""

    @abstractmethod
    def call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], training: bool, taps: Sequence[Any] = (), tape: Any = None
    ) -> tuple[Any, list[Any]]:
        """The model's output, and that of each layer in `taps`. Under mixed precision, outputs come back as float32."""

    @abstractmethod
    def check_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Call the model once without training it, which builds it, and refuse one that could not be trained whole."""

    @abstractmethod
    def call_parameters(self) -> Sequence[inspect.Parameter]:
        """The parameters through which the model takes data."""

    @abstractmethod
    def explain(self, inputs: Mapping[str, Any]) -> str | None:
        """After a call failed on `inputs`, which are named by key: a well-known cause and its fix, if one fits."""

    def penalties(self) -> list[Tensor]:
        """The losses that the model itself adds, such as regularizers."""
        return []

    def arrange(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The positional arguments for several inputs: one each if the model takes that many, else one list."""
        if len(inputs) < 2:
            return inputs
        kinds = [parameter.kind for parameter in self.call_parameters()]
        positional = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        return inputs if positional > 1 or inspect.Parameter.VAR_POSITIONAL in kinds else [list(inputs)]

    # Layers and weights

    @abstractmethod
    def layers(self) -> dict[str, Any]:
        """All layers by name, nested ones too."""

    @abstractmethod
    def _children(self) -> list[Any]:
        """The top-level layers, in order."""

    def nested_layers(self) -> list[Any]:
        """The layers as FastEstimator numbers them: each before those inside it, and on torch the model first."""
        return list({id(layer): layer for layer in self.layers().values()}.values())

    def find_layer(self, layer: Any, nested: bool = False) -> Any:
        """The layer given by its name, by its index among the top-level layers or all `nested` ones, or itself."""
        layers = self.layers()
        if isinstance(layer, str):
            if layer in layers:
                return layers[layer]
            raise ValueError(
                f"Model {self.name!r} has no layer {layer!r}.{did_you_mean(layer, layers)} It has: {', '.join(layers)}."
            )
        if isinstance(layer, int):
            children = self.nested_layers() if nested else self._children()
            if -len(children) <= layer < len(children):
                return children[layer]
            raise ValueError(f"Model {self.name!r} has {len(children)} layers, so there is none at index {layer}.")
        if any(layer is known for known in (self.model, *layers.values())):
            return layer
        raise ValueError(f"{layer!r} is not a layer of model {self.name!r}. Give a layer of it, a name or an index.")

    @abstractmethod
    def freeze(self, layers: Sequence[Any]) -> Callable[[], None]:
        """Hold the weights and batch-norm statistics of `layers`. Returns the function that lets them go again."""

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """The floating-point weights, frozen ones too, under names such as "fc1/bias" or, on Keras, "dense/bias_0"."""

    def sharded_weights(self) -> list[Tensor]:
        """Those of which this worker holds only a part."""
        return list(filter(is_distributed, self.weights().values()))

    def laid_out_as(self, weight: Tensor, value: Tensor) -> Tensor:
        """`value`, whole or sharded as `weight` is. All workers ask together."""
        return value

    def named_weights(self) -> dict[str, Tensor]:
        """The weights under names that are the same in any process."""
        return self.weights()

    @abstractmethod
    def trainable_flags(self) -> list[bool]:
        """Which parts of the model are trainable."""

    @abstractmethod
    def set_trainable_flags(self, flags: Sequence[bool]) -> None:
        """Go back to what `trainable_flags` returned."""

    def own_flags(self) -> list[bool]:
        """`trainable_flags` as they would be without any Freeze."""
        return [flag or at in self.record.held_flags for at, flag in enumerate(self.trainable_flags())]

    def mark(self) -> str:
        """A hash of a few values of each weight, which tells one set of weights from another at little cost."""
        digest = hashlib.sha256()
        if self.built:
            for weight in self.weights().values():
                digest.update(self._sample(weight, 64))
        return digest.hexdigest()[:16]

    @abstractmethod
    def _sample(self, weight: Tensor, count: int) -> bytes:
        """The bytes of about `count` evenly spaced values of a weight."""

    def stamps(self) -> tuple[Any, Any]:
        """What changes when the variables, and the optimizers' state, are written to. It reads none of their values.

        A framework may count only some writes, or none.
        """
        return None, None

    def hooks(self) -> list[dict[int, Any]]:
        """The tables of those hooks of layers and weights that can replace a value, each under a number of its own."""
        return []

    def generators(self) -> list[Tensor]:
        """The variables that hold the random state of layers, each a seed and a count."""
        return []

    @abstractmethod
    def trainable(self) -> list[Tensor]:
        """The weights that an update changes."""

    @abstractmethod
    def statistics(self) -> list[Tensor]:
        """The running statistics of normalization layers, which a forward pass changes."""

    @abstractmethod
    def variables(self) -> dict[str, Tensor]:
        """All that the model holds, under names that are the same in any process: weights, buffers and seed state."""

    @abstractmethod
    def read(self, variables: Sequence[Tensor]) -> list[Tensor]:
        """Copies of the values of `variables`, on their device."""

    @abstractmethod
    def assign(self, variables: Sequence[Tensor], values: Sequence[Any]) -> None:
        """Overwrite `variables` with tensors or NumPy arrays."""

    def snapshot(self) -> Callable[[], None]:
        """A function that puts the model's variables and modes back as they are now."""
        record, variables = self.record, list(self.variables().values())
        values, training, optimizer_mode = self.read(variables), record.training, record.optimizer_mode

        def restore() -> None:
            self._switch_optimizer(optimizer_mode)  # First, since it may change the weights.
            self.assign(variables, values)
            record.training = training

        return restore

    def state_dict(self) -> dict[str, Any]:
        """All that training changes in the model, its optimizers and its loss scaler. It may share their memory."""
        record = self.record
        return {
            "model": self.weights_state(),
            "optimizers": [self._optimizer_state(optimizer) for optimizer in self.optimizers()],
            "updates": int(record.updates.get()),
            "scaler": record.scaler and record.scaler.state_dict(),
            "optimizer_mode": record.optimizer_mode and list(record.optimizer_mode),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""
        mode = state.get("optimizer_mode")  # Format 1 has none.
        self._switch_optimizer(mode and (mode[0], mode[1]))
        self.record.training = None
        self.load_weights_state(state["model"])
        for optimizer, saved in zip(self.optimizers(), state["optimizers"], strict=True):
            self._load_optimizer_state(optimizer, saved)
        self.record.updates.set(state["updates"])
        if self.record.scaler:
            self.record.scaler.load_state_dict(state["scaler"])

    @abstractmethod
    def weights_state(self) -> Any:
        """The part of `state_dict` that is the model's own."""

    @abstractmethod
    def load_weights_state(self, state: Any) -> None: ...

    @abstractmethod
    def _optimizer_state(self, optimizer: Any) -> Any: ...

    @abstractmethod
    def _load_optimizer_state(self, optimizer: Any, state: Any) -> None: ...

    def shortcuts(self) -> dict[str, bool]:
        """Which of the Network's shortcuts this model has taken."""
        return {"compiled": self.record.tuning.compile}

    @abstractmethod
    def fingerprint(self) -> tuple[Any, ...]:
        """What a compiled step takes for granted about the model. It is compiled again when this changes."""

    # Files

    @abstractmethod
    def save(self, stem: Path, optimizer: bool, architecture: bool) -> list[Path]:
        """Write the weights to `stem` plus `suffix`, and the other parts beside them. The weights' path comes first."""

    @abstractmethod
    def load(self, path: Path, optimizer: bool) -> None: ...


def _has_modes(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
