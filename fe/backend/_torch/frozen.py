"""The frozen base of a model with adapters, which files may leave out since `model_fn` makes it again."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from fe._core.files import Location, atomic_path
from fe._core.seeds import get_seed
from fe.backend._handle import ModelHandle

Digests = dict[str, str]
"""The hashes of weights, by their names in the model's `state_dict`."""

LEFT_OUT = "fe_frozen_base"
"""The entry of a weights file that holds the `Digests` of what it lacks."""


class Base(NamedTuple):
    """The weights that `model_fn` left frozen, and whether it ran under a seed."""

    digests: Digests
    seeded: bool


def digests_of(weights: Mapping[str, Any]) -> Digests:
    """Of those that are ordinary tensors: not sharded, quantized or offloaded. Tied ones are hashed once."""
    ordinary = {
        id(weight): weight
        for weight in weights.values()
        if type(weight) in (torch.nn.Parameter, torch.Tensor) and weight.layout is torch.strided and not weight.is_meta
    }
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        found = dict(zip(ordinary, pool.map(_digest, ordinary.values()), strict=True))
    return {name: found[id(weight)] for name, weight in weights.items() if id(weight) in found}


def _digest(weight: Any) -> str:
    digest = hashlib.sha256(f"{weight.dtype}{tuple(weight.shape)}".encode())
    digest.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _parameters(model: Any) -> dict[str, Any]:
    return dict(model.named_parameters(remove_duplicate=False))


def take_in(handle: ModelHandle) -> None:
    """Note the base of a model that `model_fn` has just made, and let all its dropout run in training."""
    model, stored = handle.model, handle.model.state_dict()
    frozen = {name: weight for name, weight in _parameters(model).items() if not weight.requires_grad}
    # peft's idle copy of a layer in `modules_to_save` is often drawn at random.
    base = {name: weight for name, weight in frozen.items() if name in stored and ".original_module." not in name}
    handle.record.base = Base(digests_of(base), get_seed() is not None)
    # `from_pretrained` leaves a model in eval mode. That is not the user's wish to keep its frozen modules so.
    if any(hasattr(module, "save_pretrained") and not module.training for module in model.modules()):
        norms = [one for one in model.modules() if getattr(one, "track_running_stats", False) and not one.training]
        handle.keep_in_eval({})
        handle.begin("eval")
        for norm in norms:  # Their statistics are part of the base.
            norm.eval()


def unchanged(model: Any, base: Digests) -> dict[str, Any]:
    """By name, those of the weights in `base` that the model holds now."""
    weights = {name: weight for name, weight in _parameters(model).items() if name in base}
    return {name: weights[name].detach() for name, digest in digests_of(weights).items() if digest == base[name]}


def beside_adapter(handle: ModelHandle) -> list[str]:
    """The weights that train or have changed, and that the file of the adapter named "default" would lack."""
    model, base = handle.model, handle.record.base.digests if handle.record.base else {}
    weights = {
        name: weight
        for name, weight in _parameters(model).items()
        if not {"default", "original_module"} & set(name.split("."))
    }
    changed = base.keys() - unchanged(model, base).keys()
    if not (own := [name for name, weight in weights.items() if weight.requires_grad or name in changed]):
        return []
    from peft import get_peft_model_state_dict

    saved = {id(weights[name]) for name in get_peft_model_state_dict(model) if name in weights}
    return [name for name in own if id(weights[name]) not in saved]


def some_of(names: list[str]) -> str:
    return f"{len(names)} frozen weight{'s' * (len(names) != 1)} ({names[0]}{', ...' * (len(names) > 1)})"


def save_without_base(handle: ModelHandle, path: Location) -> None:
    """Write a weights file that has, in place of each frozen weight that is still as it was built, its hash."""
    base, stored = handle.record.base.digests, handle.model.state_dict()  # This gathers a sharded model.
    same = unchanged(handle.model, base)
    own = {name: value for name, value in stored.items() if name not in same}
    own |= {name: value.cpu() for name, value in own.items() if isinstance(value, torch.Tensor)}
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        torch.save({**own, LEFT_OUT: {name: base[name] for name in same}}, file)


def with_base(handle: ModelHandle, saved: Any) -> Any:
    """The content of a weights file, with the model's own weights for any that it lacks, if they are the same."""
    if not isinstance(saved, dict) or LEFT_OUT not in saved:
        return saved
    base = saved.pop(LEFT_OUT)
    same = unchanged(handle.model, base)
    if other := [name for name in base if name not in same]:
        raise ValueError(
            f"The file holds adapters for another base than model {handle.name!r} has: they differ in "
            f"{some_of(other)}. Build the model from the same pretrained weights, revision and dtype, and if some of "
            "the base is drawn at random, under the same seed."
        )
    return {**same, **saved}
