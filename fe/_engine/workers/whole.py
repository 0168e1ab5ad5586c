"""Let the first worker see whole models, while their weights are sharded over all."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from fe._collective import Group
from fe._core.errors import GraphError
from fe.backend._handle import ModelHandle
from fe.backend._placement import Placement, Request
from fe.summary import System


@contextmanager
def whole_models(system: System) -> Iterator[None]:
    """All workers enter it. On rank 0, a sharded model is an ordinary one, which is gathered if it is read.

    The others wait at the end of the block, and supply their shards. So nothing in it may call a collective.
    """
    group = system.engine.group
    placements = system.network.runtime.sharded_placements()
    if not placements:
        yield
    elif group.rank:
        yield
        while (order := _order(group)) is not None:
            placements[order[0]].serve(order[1])
    else:
        with ExitStack() as stack:
            for number, placement in enumerate(placements):
                stack.enter_context(placement.whole(lambda request, n=number, p=placement: _ask(group, n, p, request)))  # type: ignore[misc]
            yield
        _order(group)


def shards_as_if_whole(system: System) -> AbstractContextManager[None]:
    """For a user's code that all workers run together on their own parts of the weights."""
    placements = system.network.runtime.sharded_placements()
    return placements[0].as_if_whole() if placements else nullcontext()


def check_apart(handles: Sequence[ModelHandle]) -> None:
    """Refuse models that are to be sharded and have a weight in common, since each gathers only its own."""
    owners: dict[int, ModelHandle] = {}
    for handle in handles:
        for name, weight in handle.weights().items():
            if (owner := owners.setdefault(id(weight), handle)) is not handle:
                raise GraphError(
                    f"Model {handle.name!r} shares its weight {name!r} with model {owner.name!r}, which sharding does "
                    "not allow. Make them one model, make the shared layers a model of their own, or train without "
                    "sharding."
                )


def _ask(group: Group, number: int, placement: Placement, request: Request) -> None:
    with group.hidden(False):
        group.total([number + 1, request])
        placement.serve(request)


def _order(group: Group) -> tuple[int, Request] | None:
    number, request = map(int, group.total([0, 0]))
    return (number - 1, Request(request)) if number else None
