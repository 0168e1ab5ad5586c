"""Follow which keys were read at a reduced size, so that no image parts from its boxes or keypoints unseen."""

from collections.abc import Sequence

from fe._core.errors import GraphError
from fe._core.part import is_ours, made_at
from fe._plan.node import Node, flatten


class Reducing:
    """An op that may give its outputs at a smaller size than the data has them."""

    def reduces(self) -> bool:
        raise NotImplementedError


class Placing:
    """An op that takes coordinates to be those of its images."""

    def coordinate_keys(self) -> list[str]:
        """Its inputs that are neither an image nor a mask."""
        raise NotImplementedError


def refuse_mixed_scales(nodes: Sequence[Node]) -> None:
    """Raise if an op gets an image and coordinates, of which only one was reduced. A mask shows that by its size."""
    reduced: set[str] = set()
    for node in (node for node in flatten(nodes) if not node.body):
        op, paired = node.op, len(node.op.inputs) == len(node.op.outputs)
        if isinstance(op, Reducing) and op.reduces():
            reduced.update(op.outputs)
            continue
        if reduced.isdisjoint(op.inputs):
            reduced.difference_update(op.outputs)
            continue
        for key in op.coordinate_keys() if isinstance(op, Placing) else ():
            if (key in reduced) != (op.inputs[0] in reduced):
                small, full = (key, op.inputs[0]) if key in reduced else (op.inputs[0], key)
                raise GraphError(
                    f"{node.label} moves {full!r} with {small!r}, which ReadImage has reduced, so the two no longer "
                    f"fit. Name {full!r} in that ReadImage too, as its bbox_in, keypoints_in or mask_in.\n{made_at(op)}"
                )
        keywise = paired and is_ours(type(op)) and (isinstance(op, Placing) or not node.spec.calls_user_code)
        written = {new for at, new in enumerate(op.outputs) if not keywise or op.inputs[at] in reduced}
        reduced = reduced.difference(op.outputs) | written
