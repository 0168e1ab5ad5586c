"""Keep the workers' copies of the models alike, and notice if they are not."""

import zlib
from collections.abc import Mapping

import numpy as np

from fe._collective import Group
from fe._core.errors import GraphError
from fe._engine.workers.joins import close
from fe.backend._dispatch import to_number
from fe.backend._framework import Tensor
from fe.backend._handle import ModelHandle

_ROUNDING = 1e-5
"""Different processors may take the same optimizer step with other last digits."""


def replicated(handle: ModelHandle) -> dict[str, Tensor]:
    """The variables of which each worker has a whole copy, but for its own generators."""
    own = {*map(id, handle.generators()), *map(id, handle.sharded_weights())}
    return {name: variable for name, variable in handle.variables().items() if id(variable) not in own}


def checksum(variables: Mapping[str, Tensor]) -> int:
    """It changes with any bit of them."""
    mark = 0
    for variable in variables.values():
        if not getattr(variable, "is_sparse", False):
            mark = zlib.crc32(np.ascontiguousarray(to_number(variable)).reshape(-1).view(np.uint8).data, mark)
    return mark


def take_from_first(handle: ModelHandle, variables: Mapping[str, Tensor], group: Group) -> str | None:
    """Give every worker rank 0's `variables`. Returns the name of one that differed here by more than rounding."""
    sent = group.broadcast(None if group.rank else {name: to_number(value) for name, value in variables.items()})
    if not group.rank:
        return None
    differing = sorted(sent.keys() ^ variables.keys())
    for name in sent.keys() & variables.keys():
        if not close(to_number(variables[name]), sent[name], _ROUNDING):
            differing.append(name)
        if tuple(variables[name].shape) == sent[name].shape:  # A cache may have grown with the data.
            handle.assign([variables[name]], [sent[name]])
    return min(differing, default=None)


def align(handle: ModelHandle, group: Group, when: str) -> None:
    """Refuse weights that have drifted apart, and give all rank 0's buffers, which followed its shard of the data."""
    variables = replicated(handle)
    trained = {*map(id, handle.weights().values())} - {*map(id, handle.statistics())}
    weights = {name: variable for name, variable in variables.items() if id(variable) in trained}
    buffers = {name: variable for name, variable in variables.items() if name not in weights}
    marks = np.array([checksum(weights), checksum(buffers)])
    highest, lowest = group.most([*marks, *-marks]).reshape(2, 2)
    weights_differ, buffers_differ = highest != -lowest
    if buffers_differ:
        take_from_first(handle, buffers, group)
    for rank, name in enumerate(group.gather(take_from_first(handle, weights, group)) if weights_differ else ()):
        if name:
            raise GraphError(
                f"The workers' copies of model {handle.name!r} have drifted apart {when}: {name!r} differs between "
                f"workers 0 and {rank}. Weights may change only in ways that are the same on all. Give a trace that "
                "changes them every_worker = True, and change none from a worker's own samples or random numbers."
            )
