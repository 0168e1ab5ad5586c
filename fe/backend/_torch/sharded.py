"""A model whose weights, gradients and optimizer state FSDP2 spreads over the workers."""

import collections
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import distribute_tensor

from fe._collective import Group
from fe._core.errors import GraphError
from fe._core.nest import leaves
from fe.backend._dispatch import handle_of, is_distributed, local_part
from fe.backend._framework import Tensor
from fe.backend._handle import ModelHandle
from fe.backend._placement import Backward, Gradients, Placement, Request, Share
from fe.backend._torch import private
from fe.backend._torch.backward import whole_backward, without_nan
from fe.backend._torch.dtensors import Mended, as_if_whole, like, whole
from fe.backend._torch.layout import map_output
from fe.backend._torch.views import Views, replace_weights

_SMALLEST_BLOCK = 1 << 16
"""A layer with fewer weights is not worth messages of its own, and is gathered with the model around it."""
_WATCHED_CALLS = 8


def blocks_of(module: torch.nn.Module, uses: collections.Counter[int]) -> Iterator[torch.nn.Module]:
    """The layers to gather one at a time: large members of a ModuleList or Sequential that share no weight."""
    for child in module.children():
        own = collections.Counter(id(weight) for _, weight in child.named_parameters(remove_duplicate=False))
        is_member = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
        is_list = isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.ParameterList)
        is_large = sum(weight.numel() for weight in child.parameters()) >= _SMALLEST_BLOCK
        if is_member and is_large and not is_list and all(uses[key] == count for key, count in own.items()):
            yield child
        else:
            yield from blocks_of(child, uses)


class Sharded(Placement):
    """Applies FSDP2 for the length of a job, unless `model_fn` has.

    Args:
        stays: A model that `model_fn` has sharded stays so after the job.
    """

    is_sharded = True

    def __init__(self, model: Any, group: Group, stays: bool) -> None:
        super().__init__(model, group)
        self._handle, self._stays = handle_of(model), stays
        self._reached: set[int] = set()
        self._watched: set[int] = set()
        self._order = 0
        """Stands for the blocks that have been called since the last backward pass."""
        self._states: dict[int, Any] = {}
        self._gathered: dict[int, Any] = {}
        self._mark: int | None = None
        self._state_mark = 0

    # For the length of a job

    @contextmanager
    def holding(self) -> Iterator[None]:
        """After an error the model stays sharded, since the workers may no longer be able to gather it."""
        record = self._handle.record
        is_users = record.shards is None and bool(self._handle.sharded_weights())
        self._views = views = record.shards = record.shards or Views(self._handle, {} if is_users else self._shard())
        self._states = {id(optimizer): optimizer.state for optimizer in self._handle.optimizers()}
        layout, record.channels_last = record.channels_last, False  # Its trial takes gradients behind FSDP's back.
        with ExitStack() as hooks:
            self._watch(hooks)
            try:
                yield
            finally:
                record.channels_last, record.shards = layout, None if is_users else views
        if not (is_users and self._stays):
            self._unshard()
        record.shards = None

    def _shard(self) -> dict[tuple[Any, str], Tensor]:
        model, handle = self._model, self._handle
        self._refuse_hooks(model.parameters())
        before = {(module, n): w for module in model.modules() for n, w in private.parameters(module).items()}
        mesh = init_device_mesh(handle.framework.device.type, (self.group.size,))
        uses = collections.Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        kept = {weight for weight in model.parameters() if not (weight.ndim and weight.is_floating_point())}
        for weight in model.parameters():
            weight.data, weight.grad = weight.data.contiguous(), None
        for module in (*blocks_of(model, uses), model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=kept)
        new = {id(old): private.parameters(module)[name] for (module, name), old in before.items() if old is not None}
        replace_weights(handle, new)
        for optimizer in handle.optimizers():
            optimizer.state = _moved(optimizer.state, new, lambda weight, value: like(weight, _beside(weight, value)))
        handle.record.is_offloaded = False
        return before

    def _refuse_hooks(self, weights: Iterable[Tensor]) -> None:
        if any(map(private.has_hooks, weights)):
            raise GraphError(f"Model {self._handle.name!r} has hooks on its weights, which shard=True would lose.")

    def _unshard(self) -> None:
        """The optimizers' state goes to the host, since it need not fit beside the weights."""
        views, ordinary = self._views, {id(weight): own for own, weight in self._views.pairs}
        states = [_moved(o.state, ordinary, lambda _, value: _on_host(value)) for o in self._handle.optimizers()]
        for own, weight in views.pairs:
            views.fill(own, whole(weight))
        views.show_ordinary(lambda _: None)
        views.forget_sharded()
        for optimizer, state in zip(self._handle.optimizers(), states, strict=True):
            optimizer.state = state
        self._handle.record.is_offloaded = self._handle.framework.device.type != "cpu"

    def _watch(self, hooks: ExitStack) -> None:
        names = dict(self._model.named_parameters())
        for number, (prefix, module) in enumerate(self._model.named_modules()):
            if isinstance(module, FSDPModule):
                module.set_reshard_after_forward(True, recurse=False)  # So the model's weights are always the shards.
                if hasattr(module, "set_reduce_scatter_unused_params"):
                    module.set_reduce_scatter_unused_params(True, recurse=False)
                note = functools.partial(self._note_call, number, prefix, names, hooks)
                hooks.enter_context(module.register_forward_pre_hook(note))
                hooks.enter_context(module.register_forward_hook(_without_views, prepend=True))
                watch = _WriteWatch(self._handle.name, set(map(id, names.values())))
                hooks.enter_context(module.register_forward_pre_hook(watch.before))
                hooks.enter_context(module.register_forward_hook(watch.after, prepend=True))

    def _note_call(
        self, number: int, prefix: str, sharded: dict[str, Tensor], hooks: ExitStack, module: Any, _: Any
    ) -> None:
        """FSDP has just gathered the module's weights. Those that get a gradient will say so."""
        if not isinstance(module, FSDPModule) or not torch.is_grad_enabled():
            return
        self._order = zlib.crc32(str(number).encode(), self._order)
        for name, weight in module.named_parameters(prefix):
            if id(weight) not in self._watched and weight.requires_grad and not is_distributed(weight):
                self._watched.add(id(weight))
                reach = functools.partial(lambda key, _: self._reached.add(key), id(sharded.get(name, weight)))
                hooks.enter_context(weight.register_post_accumulate_grad_hook(reach))

    # Gradients

    def gradients(
        self, loss: Tensor, weights: Sequence[Tensor], share: Share | None, backward: Backward
    ) -> tuple[Tensor, Gradients]:
        if backward.plain is None or is_distributed(loss):
            raise GraphError(
                f"Model {self._handle.name!r} is sharded, so its weights serve only inside its forward pass, and "
                "UpdateOp must take the gradients itself. For a penalty on the weights, use the optimizer's "
                "weight_decay; or train without sharding."
            )
        (scale, retain, models), size = backward.plain, self.group.size
        empty = share is not None and share.counts is not None and not share.counts
        loss = loss / size if share is None else share.of(loss)  # In a dry run, all workers have the same batch.
        target, self._reached = loss * (size if scale is None else size * scale), set()  # FSDP averages.
        with without_nan(target if empty else None):
            others = [weight for model in models for weight in model.parameters()]
            found = whole_backward(target, weights, retain, others) if target.requires_grad else [None] * len(weights)
        with torch.no_grad():
            return self._agreed(loss.detach().nan_to_num(0.0) if empty else loss.detach(), weights, found, scale)

    def _agreed(
        self, loss: Tensor, weights: Sequence[Tensor], found: Gradients, scale: Any
    ) -> tuple[Tensor, Gradients]:
        """The whole loss, and gradients that are missing, or not finite, on all workers alike."""
        framework, size, order, self._order = self._handle.framework, self.group.size, self._order, 0
        pairs = list(zip(weights, found, strict=True))
        reached = [id(w) in self._reached if is_distributed(w) else g is not None for w, g in pairs]
        finite = framework.all_finite([gradient for gradient in found if gradient is not None])
        marks = np.array([order, not finite, *reached])
        (order, broken, *counts), (lowest, _, *least) = self.group.most([*marks, *-marks]).reshape(2, -1) * [[1], [-1]]
        if order != lowest or (counts != least and not hasattr(FSDPModule, "set_reduce_scatter_unused_params")):
            raise GraphError(
                f"The workers' samples have taken different paths through model {self._handle.name!r}, which "
                "sharding cannot follow. Call the same layers for any input, or train without sharding."
            )
        found = [g if count else None for g, count in zip(found, counts, strict=True)]
        copies = [at for at, weight in enumerate(weights) if counts[at] and not is_distributed(weight)]
        own = [torch.zeros_like(weights[at]) if (g := found[at]) is None else g / size for at in copies]
        loss, *sums = self.group.all_reduce([loss, *own])
        for at, gradient in zip(copies, sums, strict=True):
            found[at] = gradient
        if broken:
            found = [gradient if gradient is None else gradient * torch.nan for gradient in found]
        return loss * torch.nan if broken and scale is None else loss, found

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        def copies(gradient: Tensor) -> float:
            if not is_distributed(gradient):
                return self.group.size
            sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
            return self.group.size / functools.reduce(int.__mul__, (n for n, p in sizes if not p.is_replicate()), 1)

        norms = private.foreach_norm([local_part(gradient).float() for gradient in gradients])
        squares = torch.stack(norms).square() / norms[0].new_tensor(list(map(copies, gradients)))
        return self.group.all_reduce([squares.sum()])[0].sqrt()

    def as_if_whole(self) -> AbstractContextManager[None]:
        return as_if_whole()

    def mended(self) -> AbstractContextManager[None]:
        return Mended()

    # The first worker's view

    @contextmanager
    def whole(self, ask: Callable[[Request], None]) -> Iterator[None]:
        views = self._views

        def state_of(optimizer: Any) -> Any:
            if not self._gathered:
                ask(Request.STATE)
                self._state_mark = self._state_checksum()
            return self._gathered[id(optimizer)]

        self._states = {id(optimizer): optimizer.state for optimizer in self._handle.optimizers()}
        views.empty(lambda: ask(Request.WEIGHTS))
        views.show_ordinary(state_of)
        try:
            yield
            if self._gathered and self._state_mark != self._state_checksum():
                raise GraphError(
                    f"A trace has changed the optimizer's state of model {self._handle.name!r}, which is sharded. Set "
                    "every_worker = True in the trace, so that each worker changes its own part."
                )
            if self._mark is not None:
                self._refuse_hooks(own for own, _ in views.pairs)
                if self._mark != self._checksum():
                    ask(Request.CHANGED)
        finally:
            self._gathered, self._mark = {}, None
            views.show_sharded()
            views.empty()

    @torch.no_grad()
    def serve(self, request: Request) -> None:
        views, keeps = self._views, not self.group.rank
        if request is Request.WEIGHTS:
            device = self._device_with_room()
            for own, weight in views.pairs:
                values = whole(weight)
                if keeps:
                    views.fill(own, values.to(device))
            self._mark = self._checksum() if keeps else None
        elif request is Request.STATE:
            ordinary = {id(weight): own for own, weight in views.pairs}
            for optimizer in self._handle.optimizers():
                state = self._states[id(optimizer)] if keeps else optimizer.state
                found = _moved(state, ordinary, lambda _, value: (_on_host(value), None)[not keeps])
                self._gathered |= {id(optimizer): found} if keeps else {}
        else:
            for own, weight in views.pairs:
                values = own.detach() if keeps else torch.empty(weight.shape, dtype=weight.dtype)
                weight.copy_(distribute_tensor(values, weight.device_mesh, weight.placements))

    def _checksum(self) -> int:
        return _checksum(own for own, _ in self._views.pairs)

    def _state_checksum(self) -> int:
        return _checksum(leaves([list(state.values()) for state in self._gathered.values()]))

    def _device_with_room(self) -> Any:
        device, size = self._handle.framework.device, sum(w.numel() * w.element_size() for _, w in self._views.pairs)
        return "cpu" if device.type == "cuda" and 2 * size > torch.cuda.mem_get_info(device)[0] else device


class _WriteWatch:
    """Refuses a module whose first calls write to gathered weights, since FSDP then frees those."""

    def __init__(self, model_name: str, lasting: set[int]) -> None:
        self._model_name, self._lasting = model_name, lasting
        self._calls: collections.Counter[bool] = collections.Counter()
        self._marks: dict[str, str] = {}

    def before(self, module: Any, _: Any) -> None:
        self._calls[module.training] += 1
        is_watched = isinstance(module, FSDPModule) and self._calls[module.training] <= _WATCHED_CALLS
        self._marks = self._read(module) if is_watched else {}

    def after(self, module: Any, *_: Any) -> None:
        now = self._read(module) if self._marks else {}
        if written := [name for name, mark in now.items() if mark != self._marks.get(name, mark)]:
            raise GraphError(
                f"Model {self._model_name!r} writes to its weight {written[0]!r} in its forward pass, which sharding "
                "would lose. Make it a buffer, write to it in a trace, or train without sharding."
            )

    def _read(self, module: Any) -> dict[str, str]:
        return {
            name: f"{weight.data_ptr()} {weight.detach().sum(dtype=torch.float32).item()}"
            for name, weight in module.named_parameters()
            if id(weight) not in self._lasting and not is_distributed(weight)
        }


@contextmanager
def gathered(handle: ModelHandle) -> Iterator[None]:
    """During the block, a model that is sharded outside a job is an ordinary one. All workers enter it together."""
    views = handle.record.shards or Views(handle, {})
    for own, weight in views.pairs:
        views.fill(own, whole(weight))
    views.show_ordinary(lambda _: {})
    try:
        yield
    finally:
        views.show_sharded()
        views.empty()


def _checksum(values: Iterable[Any]) -> int:
    """Of tensors and numbers. It is never 0."""
    mark = 0
    for value in values:
        if isinstance(value, torch.Tensor):
            mark = zlib.crc32(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy(), mark)
        elif isinstance(value, int | float):
            mark = zlib.crc32(repr(value).encode(), mark)
    return mark + 1


def _without_views(module: Any, inputs: Any, output: Any) -> Any:
    """An op in place on a view would drop the hook by which FSDP gathers the weights for the backward pass."""
    return map_output(lambda tensor: tensor.clone() if tensor.grad_fn and private.is_view(tensor) else tensor, output)


def _moved(state: Any, new: dict[int, Tensor], change: Callable[[Tensor, Any], Any]) -> Any:
    """An optimizer's state under the `new` weights, with `change` applied to each entry."""
    moved: Any = collections.defaultdict(dict)
    for old, own in state.items():
        weight = new.get(id(old), old)
        moved[weight] = {name: change(weight, value) for name, value in own.items()} if isinstance(own, dict) else own
    return moved


def _on_host(value: Any) -> Any:
    return whole(value).cpu() if is_distributed(value) else value


def _beside(weight: Tensor, value: Any) -> Any:
    return value.to(weight.device) if isinstance(value, torch.Tensor) and value.ndim else value
