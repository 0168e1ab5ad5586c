"""Check the keys that slicers cut and join."""

from collections.abc import Sequence, Set
from typing import TYPE_CHECKING

from fe._core.errors import GraphError, did_you_mean
from fe._core.modes import Phase
from fe._core.part import made_at

if TYPE_CHECKING:
    from fe.slicer import Slicer


def check_slicers(
    slicers: Sequence["Slicer"], available_before: Set[str], produced: Set[str], wanted: Set[str], phase: Phase
) -> None:
    """Raise unless the slicers of `phase` find their keys, and join each key of the Network that someone reads.

    Args:
        slicers: The slicers that are active.
        available_before: The keys of the Pipeline's batch.
        produced: The keys that the Network's ops write.
        wanted: The keys that are read after the Network.
        phase: When they run.
    """
    when = f" in {phase}"
    check_sliced(slicers, available_before, when, produced)
    joined = owners_of(slicers, "unslice", when)
    if not cut_anything(slicers):
        return
    for key in sorted((wanted & produced) - joined.keys()):
        strays = [name for name in joined if name not in produced and name not in available_before]
        near = [name for name in strays if did_you_mean(name, [key])]
        hint = f" A slicer unslices {near[0]!r}, which nothing writes. Did you mean {key!r}?" if near else ""
        raise GraphError(
            f"{key!r} is needed after the Network{when}, but it is computed once for each slice, and no slicer joins "
            f"it.{hint} Add it to a slicer's `unslice`, or average it with MeanUnslicer(unslice={key!r}).\n"
            + "\n".join(map(made_at, slicers))
        )


def cut_anything(slicers: Sequence["Slicer"]) -> bool:
    return any(slicer.slice_inputs for slicer in slicers)


def check_sliced(
    slicers: Sequence["Slicer"], available: Set[str], when: str = "", produced: Set[str] = frozenset()
) -> None:
    for key, slicer in owners_of(slicers, "slice", when).items():
        if key not in available:
            hint = " Slicers run before the Network's ops." if key in produced else did_you_mean(key, available)
            raise GraphError(
                f"{type(slicer).__name__} slices {key!r}{when}, but the batch does not hold it.\n"
                f"Keys at that point: {', '.join(sorted(available)) or 'none'}.{hint}\n{made_at(slicer)}"
            )


def owners_of(slicers: Sequence["Slicer"], verb: str, when: str = "") -> dict[str, "Slicer"]:
    """The one slicer that does `verb`, "slice" or "unslice", to each key."""
    owners: dict[str, Slicer] = {}
    for slicer in slicers:
        for key in slicer.slice_inputs if verb == "slice" else slicer.unslice_inputs:
            if key in owners:
                hint = " A slicer unslices the keys that it slices, unless you set `unslice`." * (verb == "unslice")
                raise GraphError(
                    f"Two slicers {verb} {key!r}{when}, but only one can.{hint} Remove the key from one of them, or "
                    f"give them different modes.\n{made_at(owners[key])}\n{made_at(slicer)}"
                )
            owners[key] = slicer
    return owners
