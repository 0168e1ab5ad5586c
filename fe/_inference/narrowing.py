"""Cut an op that handles several keys down to some of them, as a Resize of an image and its absent mask."""

import copy
import inspect
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from fe._core.part import Part, is_ours
from fe._plan.node import AnOp, Node
from fe.op.numpyop.multivariate._base import GeometricOp
from fe.op.numpyop.univariate import ReadImage
from fe.op.numpyop.univariate._base import ColumnOp, SampleOp
from fe.op.numpyop.volume._base import VolumeOp
from fe.op.op import Op
from fe.op.tensorop._keywise import KeywiseOp
from fe.slicer import Slicer

_APart = TypeVar("_APart", bound=Part)
_KEYS = ("inputs", "outputs", "in_list", "out_list", "slice_inputs", "unslice_inputs")

# The same narrowed part is handed out again, so that a step compiled for it is too.
_made: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def arguments_with(part: Part, **changes: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that made `part`, with some of them replaced. A change to None leaves a keyword out."""
    args, kwargs = part.__fe_arguments__
    names = list(inspect.signature(type(part).__init__).parameters)[1:]
    by_position = dict(zip(names, args, strict=False))
    args = (*(changes.get(name, value) for name, value in by_position.items()), *args[len(by_position) :])
    named = {**kwargs, **{name: value for name, value in changes.items() if name not in by_position}}
    return args, {name: value for name, value in named.items() if value is not None or name not in changes}


def narrowed(node: Node[AnOp], wanted: Callable[[str, str], bool]) -> Node[AnOp] | None:
    """The node with only the pairs of an input and its output that are `wanted`. None if it cannot be cut so."""
    op = node.op
    if not (is_ours(type(op)) and isinstance(op, GeometricOp | ColumnOp | SampleOp | KeywiseOp | VolumeOp)):
        return None
    if isinstance(op, VolumeOp):
        routes = op.routes()
    elif len(op.inputs) == len(op.outputs):
        routes = [([source], [target]) for source, target in zip(op.inputs, op.outputs, strict=True)]
    else:
        return None
    places = tuple(
        place
        for place, (sources, targets) in enumerate(routes)
        if all(any(wanted(source, target) for target in targets) for source in sources)
    )
    if len(places) == len(routes):
        return node
    known = _made.setdefault(op, {})
    if places not in known:
        known[places] = _cut(op, places) if places else None
    return Node(_following(known[places], op), node.place) if known[places] else None


def narrowed_slicer(slicer: Slicer, sliced: Collection[str], joined: Collection[str]) -> Slicer | None:
    """The slicer with only these keys to cut and to join. None if that leaves it nothing to do."""
    cut = tuple(key for key in slicer.slice_inputs if key in sliced)
    join = tuple(key for key in slicer.unslice_inputs if key in joined)
    if not (cut or join):
        return None
    known = _made.setdefault(slicer, {})
    if (cut, join) not in known:
        part = known[cut, join] = copy.copy(slicer)
        part.slice_inputs = part.inputs = list(cut)
        part.unslice_inputs = part.outputs = list(join)
    return _following(known[cut, join], slicer)


def _following(part: _APart, whole: _APart) -> _APart:
    """`part`, with the settings that `whole` has now."""
    vars(part).update({name: value for name, value in vars(whole).items() if name[0] != "_" and name not in _KEYS})
    return part


def _cut(op: Op, places: Sequence[int]) -> Op | None:
    if isinstance(op, GeometricOp | ReadImage | VolumeOp):
        changes = op.arguments_for(places)
    else:
        changes = {side: [getattr(op, side)[place] for place in places] for side in ("inputs", "outputs")}
    args, kwargs = arguments_with(op, **changes)
    try:
        part = type(op)(*args, **kwargs)
    except (TypeError, ValueError):  # It is guided by what would be cut, as a crop around a mask is.
        return None
    part.__fe_origin__ = op.__fe_origin__
    return part
