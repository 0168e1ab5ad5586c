"""An optimizer's step inside a graph. Its settings are inputs, and its state stays where torch keeps it.

SGD, Adam and AdamW are written out here. Any other optimizer, or one with hooks, is called between two graphs.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fe.backend._framework import Tensor
from fe.backend._torch import private
from fe.backend._torch.capture.tape import Feed, Varies

if TYPE_CHECKING:
    from fe.backend._torch.capture.recorder import Recorder
    from fe.backend._torch.handle import TorchHandle

Group = dict[str, Any]
Due = list[tuple[Tensor, Tensor, Any]]
"""Weights, each with its gradient and the condition on which it steps."""

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_FLAGS = ("params", "maximize", "amsgrad", "decoupled_weight_decay", "nesterov", "dampening", "differentiable")
_OPTIONS = {*_FLAGS, "lr", "betas", "eps", "weight_decay", "momentum", "foreach", "fused", "capturable"}


def step(
    recorder: "Recorder",
    handle: "TorchHandle",
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    conditions: Sequence[Any],
) -> None:
    """See `Recorder.step`."""
    optimizer, reads = handle.optimizer, recorder.reads
    due = [entry for entry in zip(weights, gradients, conditions, strict=True) if entry[2] is not False]
    for name in ("step", "state", "param_groups"):
        reads.add_state(vars(optimizer), name)
    for hooks in private.step_hooks(optimizer):
        reads.state.add_container(hooks, "the optimizer's hooks")
    if reason := _obstacle(optimizer):
        return _step_outside(recorder, handle, due, reason)
    reads.state.add_container(optimizer.param_groups, "the optimizer's groups")
    reads.state.add_container(optimizer.state, "the optimizer's state")
    with torch.no_grad():
        for group in optimizer.param_groups:
            for name in _FLAGS:
                reads.add_state(group, name)
            reads.state.add_container(group["params"], "the optimizer's weights")
            members = set(map(id, group["params"]))
            if own := [entry for entry in due if id(entry[0]) in members]:
                (_adam if type(optimizer) in _ADAMS else _sgd)(recorder, optimizer, group, own)


def _obstacle(optimizer: Any) -> str | None:
    if type(optimizer) not in (*_ADAMS, torch.optim.SGD):
        return "only SGD, Adam and AdamW are compiled"
    if unknown := optimizer.defaults.keys() - _OPTIONS:
        return f"its option {min(unknown)} is not compiled"
    if any(private.step_hooks(optimizer)) or "step" in vars(optimizer):
        return "a hook or one of torch's schedulers waits for its step"
    for group in optimizer.param_groups:
        if group["differentiable"] or group.get("dampening"):
            return "it is differentiable or has dampening"
        if any(weight.dtype not in (torch.float32, torch.float64) for weight in group["params"]):
            return "it has weights in half precision"
        counts_on_host = type(optimizer) in _ADAMS and not (group["fused"] or group["capturable"])
        if counts_on_host and not all(weight.is_cpu for weight in group["params"]):
            return "it counts its steps on the host, as it is not fused"
    return None


def _step_outside(recorder: "Recorder", handle: "TorchHandle", due: Due, reason: str) -> None:
    weights, flags = [weight for weight, _, _ in due], [condition for _, _, condition in due]
    distinct = list({id(flag): flag for flag in flags if flag is not True}.values())
    places = [next((at for at, known in enumerate(distinct) if known is flag), None) for flag in flags]

    def apply(tensors: Sequence[Tensor]) -> None:
        answers = list(map(bool, tensors[len(weights) :]))
        if kept := [at for at, place in enumerate(places) if place is None or answers[place]]:
            with torch.no_grad():
                handle.apply([weights[at] for at in kept], [tensors[at] for at in kept])

    note = f"{type(handle.optimizer).__name__} of model {handle.name!r} steps between two graphs: {reason}"
    recorder.outside(apply, [*(gradient for _, gradient, _ in due), *distinct], note)


def _settings(recorder: "Recorder", read: Callable[[], Sequence[float]], device: torch.device) -> Tensor:
    """The numbers that `read` gives at each step, in float64."""
    with recorder.aside():
        numbers = torch.zeros(len(read()), dtype=torch.float64)
        array = numbers.numpy()
    held: Sequence[float] = ()

    def on_host() -> Tensor:
        nonlocal held
        if (now := read()) != held:
            array[:] = held = now
        return numbers

    def on_device() -> Tensor:
        return torch.tensor(read(), dtype=torch.float64, pin_memory=True).to(device, non_blocking=True)

    feed = Feed(on_host if device.type == "cpu" else on_device, Varies.WITH_RATES)
    return recorder.feed(feed, numbers.shape, torch.float64, device)


def _state(recorder: "Recorder", optimizer: Any, weight: Tensor, names: Sequence[str]) -> list[Tensor]:
    """What is missing starts at zero, which gives the first step that torch takes."""
    state = optimizer.state[weight]
    with recorder.aside():
        for name in names:
            if state.get(name) is None:
                scalar = name == "step"
                state[name] = weight.new_zeros((), dtype=torch.float32) if scalar else torch.zeros_like(weight)
            recorder.reads.add_state(state, name)
    return [state[name] for name in names]


def _assign(condition: Any, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value if condition is True else torch.where(condition, value, tensor))


def _sgd(recorder: "Recorder", optimizer: Any, group: Group, due: Due) -> None:
    def read() -> list[float]:
        return [float(group["lr"]), float(group["momentum"]), float(group["weight_decay"])]

    settings = _settings(recorder, read, due[0][0].device)
    recorder.reads.assume(lambda: group["momentum"] == 0)
    for weight, gradient, condition in due:
        rate, momentum, decay = settings.to(weight.dtype).unbind()
        change = (-gradient if group["maximize"] else gradient) + decay * weight
        if group["momentum"]:
            (old,) = _state(recorder, optimizer, weight, ["momentum_buffer"])
            velocity = momentum * old + change
            change = change + momentum * velocity if group["nesterov"] else velocity
            _assign(condition, [old], [velocity])
        _assign(condition, [weight], [weight - rate * change])


def _adam(recorder: "Recorder", optimizer: Any, group: Group, due: Due) -> None:
    def read() -> list[float]:
        rate, decay, betas = float(group["lr"]), float(group["weight_decay"]), group["betas"]
        first, second = float(betas[0]), float(betas[1])
        return [rate, first, second, 1 - first, 1 - second, float(group["eps"]), decay, 1 - rate * decay]

    names = ["step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])]
    states = [_state(recorder, optimizer, weight, names) for weight, _, _ in due]
    settings = _settings(recorder, read, due[0][0].device)
    counts = torch.stack([state[0] for state in states]).double() + 1
    # Stacked, they are computed once, and not again for each element of a weight.
    corrections = torch.stack([settings[0] / (1 - settings[1] ** counts), (1 - settings[2] ** counts).rsqrt()], 1)
    for at, ((weight, gradient, condition), state) in enumerate(zip(due, states, strict=True)):
        _, _, second, first_share, second_share, eps, decay, kept = settings.to(weight.dtype).unbind()
        size, scale = corrections[at].to(weight.dtype).unbind()
        gradient, start = -gradient if group["maximize"] else gradient, weight
        if group["decoupled_weight_decay"]:
            start = weight * kept
        else:
            gradient = gradient + decay * weight
        moments = [
            state[1] + first_share * (gradient - state[1]),
            second * state[2] + second_share * gradient * gradient,
        ]
        moments += [torch.maximum(largest, moments[1]) for largest in state[3:]]
        moved = start - size * moments[0] / (moments[-1].sqrt() * scale + eps)
        _assign(condition, [weight, *state], [moved, counts[at].to(state[0].dtype), *moments])
