"""Keep augmentation out of predictions, unless its `mode` asks for it."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from fe._core.errors import GraphError
from fe._core.keys import parse_keys
from fe._core.modes import MODES, parse_modes
from fe._core.part import made_at
from fe._inference.narrowing import arguments_with, narrowed
from fe._plan.node import Node, flatten
from fe.op.numpyop import NumpyOp
from fe.op.numpyop._draws import seeding
from fe.op.op import Op

_TRIALS = 16
_SIZES = ((259, 263), (2053, 2063))


def refuse_chance(nodes: Sequence[Node]) -> None:
    """Raise for a built-in op among `nodes` that draws at random, unless its `mode` names "infer"."""
    for node in flatten(nodes):
        leaves = [inner for inner in flatten([node]) if not inner.body]
        unnamed = next((leaf for leaf in leaves if not _names_infer(leaf.op)), None)
        if unnamed and is_random(node):
            which = "it" if unnamed is node else f"the {type(unnamed.op).__name__} inside it"
            raise GraphError(
                f"{node.label} is random, and would run in infer mode, so that one sample would get different "
                f'predictions. Give {which} mode="train". To keep it on purpose, as for test-time augmentation, name '
                f'that mode: mode=("train", "infer").\n{made_at(unnamed.op)}'
            )


def is_random(node: Node) -> bool:
    """Whether the op is a built-in one, or a subclass, whose result depends on a draw. Inner ops do not count."""
    spec = node.op.__fe_spec__()
    if spec.chances:
        idle = {id(inner) for inner, chance in zip(spec.body, spec.chances, strict=True) if not chance}
        return len({id(inner.op) for inner in node.body} - idle) > 1
    return spec.draws == "always" or (spec.draws == "from_ranges" and _varies(node))


def _arguments(op: Op) -> dict[str, Any]:
    args, kwargs = arguments_with(op)
    return {**dict(zip(list(inspect.signature(type(op).__init__).parameters)[1:], args, strict=False)), **kwargs}


def _names_infer(op: Op) -> bool:
    """None and "!train" let infer mode through, but do not name it."""
    given = _arguments(op).get("mode")
    with contextlib.suppress(TypeError, ValueError):  # An op of a user's may mean something else by `mode`.
        if given is not None and parse_modes(given) == op.mode:
            return "infer" in parse_keys(given, "mode")
    return "infer" in op.mode and len(op.mode) != len(MODES) - 1


def _varies(node: Node) -> bool:
    """Whether the op makes different things of one image of dark noise. True if it takes no such image."""
    first = node.op.inputs[0]
    op = cast(NumpyOp, (narrowed(node, lambda source, _: source == first) or node).op)
    for size in _SIZES:
        noise = (256 * np.random.default_rng(0).random((*size, 3), np.float32) ** 3).astype(np.uint8)
        with seeding() as reseed, contextlib.suppress(Exception):  # A crop may need a larger image.
            reseed(0)
            results = (op.forward([noise] * len(op.inputs), {"mode": "infer"})[0] for _ in range(_TRIALS))
            one = next(results)
            return not all(np.array_equal(one, other) for other in results)
    return True
