"""A torch Module behind the model protocol."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from fe._core.attributes import attributes_kept
from fe._core.errors import GraphError
from fe._core.files import atomic_path
from fe._core.nest import leaves, map_leaves
from fe._core.seeds import host_rng_kept
from fe.backend._dispatch import is_distributed
from fe.backend._framework import Tensor
from fe.backend._handle import ModelHandle
from fe.backend._torch import advice, devices, frozen, groups, layout, moving, precision, private
from fe.backend._torch import optimizer as optimizers
from fe.backend._torch.dtensors import like, state_like, whole
from fe.backend._torch.dynamo import compiled_alone
from fe.backend._torch.modes import Modes
from fe.backend._torch.tracing import NOW

_SCHEDULED = ("lr", "weight_decay", "momentum", "betas", *groups.START.values())


class TorchHandle(ModelHandle):
    suffix = ".pt"
    _stepper: optimizers.Stepper | None = None
    _listed: tuple[int, list[Tensor]] = (-1, [])

    @functools.cached_property
    def _modules(self) -> list[Any]:
        return list(self.model.modules())

    @property
    def _all_parameters(self) -> list[Tensor]:
        if self._listed[0] != self.record.views:
            self._listed = self.record.views, list(self.model.parameters())
        return self._listed[1]

    @functools.cached_property
    def _dtype(self) -> Any:
        return next((p.dtype for p in self._all_parameters if p.is_floating_point()), torch.get_default_dtype())

    @functools.cached_property
    def _norms(self) -> list[Any]:
        return [
            module
            for module in self._modules
            if isinstance(module, private.Normalization) and module.track_running_stats
        ]

    @functools.cached_property
    def _recurrent(self) -> list[Any]:
        return [module for module in self._modules if isinstance(module, torch.nn.RNNBase)]

    def make_optimizer(self, optimizer_fn: Any) -> Any:
        self.record.offered = tuple(name for name, _ in self.model.named_parameters())
        return optimizers.make(optimizer_fn, self._all_parameters)

    def untrained(self, updated: Sequence[ModelHandle]) -> str | None:
        return advice.untrained(self, updated)

    def prepare_optimizer(self) -> None:
        for optimizer in self.optimizers() if self.record.is_offloaded else ():
            optimizer.load_state_dict(optimizer.state_dict())  # It moves the state to its weights' device.
        self.record.is_offloaded = False
        if self.record.tuning.fused_optimizers and self.built:
            optimizers.fuse(self.optimizer)
        self._stepper = optimizers.Stepper(self.optimizer, direct=self.record.tuning.fused_optimizers)

    def _groups_of(self, optimizer: Any) -> list[dict[str, Any]]:
        return [groups.settings_of(group) for group in optimizer.param_groups]

    def _layout_of(self, optimizer: Any) -> Any:
        places = {id(weight): at for at, weight in enumerate(self._all_parameters)}
        return [[places.get(id(weight)) for weight in group["params"]] for group in optimizer.param_groups]

    def _set_setting(self, optimizer: Any, group: int, key: str, value: Any) -> None:
        groups.start_anew(optimizer.param_groups[group], key, value)

    def _sample(self, weight: Tensor, count: int) -> bytes:
        if type(weight := weight.detach()) is not torch.Tensor or weight.layout is not torch.strided or weight.is_meta:
            return b""
        return weight.flatten()[:: weight.numel() // count + 1].cpu().double().numpy().tobytes()

    def get_lr(self) -> float:
        return float(groups.leader(self.optimizer.param_groups)["lr"])

    def set_lr(self, lr: float, weight_decay: float | None = None) -> None:
        groups.scale_to(self.optimizer.param_groups, "lr", lr)
        if weight_decay is not None:
            groups.scale_to(self.optimizer.param_groups, "weight_decay", weight_decay)

    def join_schedule(self) -> None:
        groups.join_schedule(self.optimizer.param_groups)

    def rates(self) -> Any:
        return [
            {name: float(value) if name == "lr" else value for name, value in group.items() if name in _SCHEDULED}
            for group in self.optimizer.param_groups
        ]

    def set_rates(self, rates: Any) -> None:
        for group, values in zip(self.optimizer.param_groups, rates, strict=True):
            for name, value in values.items():
                groups.put(group, name, value)

    def apply(self, variables: Sequence[Tensor], gradients: Sequence[Tensor], condition: Any = True) -> None:
        if NOW.recorder:
            return NOW.recorder.step(self, variables, gradients, [condition] * len(variables))
        if self._stepper is None or self._stepper.optimizer is not self.optimizer:
            self._stepper = optimizers.Stepper(self.optimizer, direct=False)
        self._stepper(variables, gradients, condition)

    @property
    def built(self) -> bool:
        return not any(torch.nn.parameter.is_lazy(t) for t in (*self._all_parameters, *self.model.buffers()))

    def move_to(self, device: Any = None) -> None:
        moving.move_model(self, device)

    def float_type(self) -> str:
        return str(self._dtype).removeprefix("torch.")

    def call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], training: bool, taps: Sequence[Any] = (), tape: Any = None
    ) -> tuple[Any, list[Any]]:
        args = list(map(self._cast, args))
        kwargs = kwargs and {name: self._cast(value) for name, value in kwargs.items()}
        record = self.record
        if NOW.recorder:
            NOW.recorder.add_model(self)
        if record.channels_last is None and record.tuning.channels_last and self.built:
            record.channels_last = self._probe_layout(args, kwargs)
        if record.precision and training not in record.endings and self.built:
            record.endings[training] = self._probe_ending(args, kwargs, training)
        run = self._call_channels_last if record.channels_last and record.tuning.channels_last else self._call
        if NOW.models and not NOW.recorder:
            return NOW.models.call(self, run, args, kwargs, training, taps)
        compiled = record.compiled_alone and record.tuning.compile and not (taps or NOW.recorder) and self.built
        return run(compiled_alone(self.model) if compiled else self.model, args, kwargs, training, taps)

    def _probe_layout(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether to feed the model channels-last images. Only the model and the device decide, never a clock."""
        convolves = any(isinstance(module, torch.nn.Conv2d) for module in self._modules)
        gains = self._dtype is torch.float32 and bool(self.record.precision or not self.framework.num_gpus)
        if not (convolves and gains and any(map(layout.is_image, (*args, *kwargs.values())))):
            return False

        def run(channels_last: bool, training: bool) -> Any:
            call = self._call_channels_last if channels_last else self._call
            with self._trial(args, kwargs) as given:
                return call(self.model, *given, training, ())[0]

        restore = self.snapshot()
        try:
            return layout.takes_channels_last(run, self.trainable(), training=bool(self.optimizers()))
        finally:
            restore()

    def _probe_ending(self, args: Sequence[Any], kwargs: Mapping[str, Any], training: bool) -> precision.Ending:
        restore = self.snapshot()
        try:
            with self._trial(args, kwargs) as given:
                return precision.find_ending(lambda: self._call(self.model, *given, training, ())[0])
        finally:
            restore()

    @contextmanager
    def _trial(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
        """Yields copies of the arguments for a call that leaves no mark on generators or plain attributes."""
        if NOW.recorder:
            NOW.recorder.refuse("calls a model that has yet to be tried on real values")
        generators = self.framework.rng_state()
        try:
            with host_rng_kept(), attributes_kept([self.model], self.variables().values()):
                yield map_leaves(lambda v: v.detach().clone() if torch.is_tensor(v) else v, (args, kwargs))
        finally:
            self.framework.set_rng_state(generators)

    def _call_channels_last(
        self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], training: bool, taps: Sequence[Any]
    ) -> tuple[Any, list[Any]]:
        args = [layout.to_channels_last(value) for value in args]
        kwargs = {name: layout.to_channels_last(value) for name, value in kwargs.items()}
        output, tapped = self._call(model, args, kwargs, training, taps)
        return layout.to_usual(output), tapped

    def _call(
        self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], training: bool, taps: Sequence[Any]
    ) -> tuple[Any, list[Any]]:
        self._set_training(training)
        half, ending = self.record.precision, self.record.endings.get(training)
        no_cudnn = self._recurrent and torch.is_grad_enabled() and not all(rnn.training for rnn in self._recurrent)
        if not (taps or half or no_cudnn):
            return model(*args, **kwargs), []
        tapped: dict[Any, Any] = {}

        def tap(layer: Any, _: Any, output: Any) -> Any:
            is_tensor = isinstance(output, torch.Tensor)
            tapped[layer] = layout.to_usual(output) if is_tensor else output
            # Later layers get a copy, so that an in-place activation cannot change what was tapped.
            return tapped[layer].clone() if is_tensor else output

        with ExitStack() as stack:
            for layer in set(taps):
                stack.enter_context(layer.register_forward_hook(tap))
            if no_cudnn:
                stack.enter_context(devices.without_cudnn())
            if half:  # Cached casts of the weights would outlive an update within the step.
                kind = self.framework.device.type
                stack.enter_context(torch.autocast(kind, getattr(torch, half), cache_enabled=False))
            widening = stack.enter_context(precision.Widening(ending)) if half and ending and ending.final else None
            output = model(*args, **kwargs)
        if widening and ending and widening.count != ending.count:
            ending.count = None
        for layer in taps:
            if layer not in tapped:
                raise GraphError(f"Model {self.name!r} did not call its layer {layer}, so that has no output to give.")
        return _widen(output) if half else output, [tapped[layer] for layer in taps]

    def _set_training(self, training: bool) -> None:
        record = self.record
        if self.modes.hold(training):
            return
        if not record.users:
            self.note_modes()
        self.modes.set(training)
        record.training = None

    def set_mode(self, training: bool) -> None:
        """Put the layers into the mode in which a call would."""
        self._set_training(training)

    def note_modes(self) -> None:
        self.modes.note()

    def keep_in_eval(self, layers: Mapping[str, list[str]]) -> None:
        self.record.kept_in_eval, self.record.training = dict(layers), None
        self.modes.set(True)

    @functools.cached_property
    def modes(self) -> Modes:
        return Modes(self.model, self.record)

    def _cast(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return map_leaves(self._cast, value) if type(value) in (list, tuple, dict) else value
        return value.to(self._dtype) if value.dtype is not self._dtype and value.is_floating_point() else value

    def check_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not self.built:
            with torch.no_grad():
                self.call(args, kwargs, training=False)

    def call_parameters(self) -> Sequence[inspect.Parameter]:
        return self._forward_parameters

    @functools.cached_property
    def _forward_parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.model.forward).parameters.values())

    def explain(self, inputs: Mapping[str, Any]) -> str | None:
        return advice.explain(self, inputs)

    def layers(self) -> dict[str, Any]:
        return {name: module for name, module in self.model.named_modules() if name}

    def _children(self) -> list[Any]:
        return list(self.model.children())

    def nested_layers(self) -> list[Any]:
        return list(self.model.modules())

    def freeze(self, layers: Sequence[Any]) -> Callable[[], None]:
        weights = [weight for layer in layers for weight in layer.parameters() if weight.requires_grad]
        norms = [
            weakref.ref(module)
            for layer in layers
            for module in layer.modules()
            if isinstance(module, private.Normalization)
        ]
        for weight in weights:
            weight.requires_grad_(False)
        self.record.held += norms

        def unfreeze() -> None:
            for weight in weights:
                weight.requires_grad_(True)
            for norm in norms:
                self.record.held.remove(norm)

        return unfreeze

    def weights(self) -> dict[str, Tensor]:
        return {name.replace(".", "/"): p for name, p in self.model.named_parameters() if p.is_floating_point()}

    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self._all_parameters if parameter.requires_grad]

    def trainable_flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._all_parameters]

    def set_trainable_flags(self, flags: Sequence[bool]) -> None:
        for parameter, flag in zip(self._all_parameters, flags, strict=True):
            parameter.requires_grad_(flag)

    def statistics(self) -> list[Tensor]:
        return [buffer for norm in self._norms for buffer in (norm.running_mean, norm.running_var)]

    def variables(self) -> dict[str, Tensor]:
        return dict([*self.model.named_parameters(), *self.model.named_buffers()])

    def stamps(self) -> tuple[Any, Any]:
        variables = [variable for variable in self.variables().values() if not is_distributed(variable)]
        return list(map(_stamp, variables)), [list(map(_stamp, leaves([*o.state.values()]))) for o in self.optimizers()]

    def hooks(self) -> list[dict[int, Any]]:
        return private.replacing_hooks(self.model)

    def read(self, variables: Sequence[Tensor]) -> list[Tensor]:
        return [variable.detach().clone() for variable in variables]

    def assign(self, variables: Sequence[Tensor], values: Sequence[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            tensor = value if isinstance(value, torch.Tensor) else self.framework.to_host(value)
            variable.data.copy_(like(variable, tensor))

    def laid_out_as(self, weight: Tensor, value: Tensor) -> Tensor:
        return like(weight, value)

    def snapshot(self) -> Callable[[], None]:
        restore_values = super().snapshot()
        # A module may replace a buffer rather than write into it.
        modules = [(module, dict(private.buffers(module))) for module in self._modules]
        restore_modes = self.modes.snapshot()

        def restore() -> None:
            for module, buffers in modules:
                private.buffers(module).update(buffers)
            restore_modes()
            restore_values()

        return restore

    def weights_state(self) -> Any:
        stored = dict(self.model.state_dict())
        buffers = {name: buffer for name, buffer in self.model.named_buffers() if name not in stored}
        endings = [[mode, sorted(ending.final), ending.count] for mode, ending in self.record.endings.items()]
        return {"stored": stored, "buffers": buffers, "endings": endings}

    def load_weights_state(self, state: Any) -> None:
        endings = state.get("endings", ())  # Format 1 has none.
        self.record.endings = {mode: precision.Ending(frozenset(final), count) for mode, final, count in endings}
        modules, known = dict(self.model.named_modules()), self.model.state_dict()
        for name in (*(name for name in state["stored"] if name not in known), *state["buffers"]):
            prefix, _, leaf = name.rpartition(".")
            if prefix in modules and not hasattr(modules[prefix], leaf):  # The forward pass registers it.
                modules[prefix].register_buffer(leaf, None, persistent=name in state["stored"])
        for prefix, module in modules.items():
            for leaf, buffer in list(private.buffers(module).items()):
                name = f"{prefix}.{leaf}" if prefix else leaf
                saved = state["stored"].get(name, state["buffers"].get(name))
                if saved is None:
                    continue
                if buffer is None or saved.shape != buffer.shape:  # Some start empty or grow, as a cache or a queue.
                    setattr(module, leaf, saved.to(self.framework.device if buffer is None else buffer.device))
                elif name in state["buffers"]:
                    buffer.data.copy_(saved)
        self.model.load_state_dict({name: like(known.get(name), value) for name, value in state["stored"].items()})

    def _optimizer_state(self, optimizer: Any) -> Any:
        return groups.state_with_starts(optimizer)

    def _load_optimizer_state(self, optimizer: Any, state: Any) -> None:
        groups.load_state(optimizer, state_like(optimizer, state))
        optimizers.match_layout(optimizer)

    def shortcuts(self) -> dict[str, bool]:
        return {
            **super().shortcuts(),
            "channels_last": bool(self.record.channels_last and self.record.tuning.channels_last),
            "fused_optimizer": any(group.get("fused") for o in self.optimizers() for group in o.param_groups),
        }

    def fingerprint(self) -> tuple[Any, ...]:
        return tuple(map(id, self._all_parameters)) if self.record.tuning.compile else ()

    def save(self, stem: Path, optimizer: bool, architecture: bool) -> list[Path]:
        if architecture:
            raise ValueError(
                f"save_architecture is for Keras models, and {self.name!r} is a torch model, whose architecture is "
                "its code. Leave it False, and load the weights with fe.build(model_fn, ..., weights_path=...)."
            )
        weights = self.model.state_dict()
        weights.update({name: whole(value).cpu() for name, value in weights.items() if isinstance(value, torch.Tensor)})
        files = {Path(f"{stem}.pt"): weights}
        if optimizer:
            files[Path(f"{stem}_opt.pt")] = self._optimizer_state(self.optimizer)
        for path, state in files.items():
            # Given a path, torch would write the temporary name into the archive.
            with atomic_path(path) as temporary, open(temporary, "wb") as file:
                torch.save(state, file)
        return list(files)

    def load(self, path: Path, optimizer: bool) -> None:
        weights = frozen.with_base(self, torch.load(path, map_location="cpu", weights_only=True))
        if self.sharded_weights():
            known = self.model.state_dict()
            weights = {name: like(known.get(name), value) for name, value in weights.items()}
        self.model.load_state_dict(weights)
        if optimizer:
            state = torch.load(path.with_name(f"{path.stem}_opt.pt"), map_location="cpu", weights_only=True)
            self._load_optimizer_state(self.optimizer, state)


def _stamp(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), not value.is_inference() and private.version(value)
    return value if isinstance(value, int | float) else id(value)


def _widen(output: Any) -> Any:
    """A model's output with its half-precision tensors as float32."""
    return layout.map_output(lambda tensor: tensor.float() if tensor.dtype in precision.HALF else tensor, output)
