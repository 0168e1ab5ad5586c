"""Follow geometry through ops that know nothing of it, such as a model."""

from collections.abc import Iterable

from fe.op.numpyop.volume._grid import geometry_key
from fe.op.op import Op

_LOST = ""
"""Stands for a geometry that no longer tells where a key's voxels lie."""


def geometries_after(ops: Iterable[Op], wary: bool = False) -> dict[str, list[str]]:
    """For each key, the keys that hold, after `ops`, the geometry of the volumes that it was computed from.

    With `wary`, an op that reads a geometry and writes none may have moved its results anywhere, so they are left out.
    """
    known: dict[str, set[str]] = {}
    for op in ops:
        volumes = [key for key in op.outputs if geometry_key(key) in op.outputs]
        moved, inherited = set(map(geometry_key, volumes)), {name for key in op.inputs for name in known.get(key, ())}
        known = {key: {_LOST} if names & moved else names for key, names in known.items()}
        for key in set(op.outputs) - moved:
            known[key] = {geometry_key(key)} if key in volumes else inherited
        if wary:
            known |= {key: {_LOST} for key in moved}
    return {key: sorted(names) for key, names in known.items() if names and _LOST not in names}
