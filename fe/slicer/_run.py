"""Check a Network's slicers, and run its step on their pieces."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any

import numpy as np

from fe._core.errors import DataError, GraphError, did_you_mean
from fe._core.keys import to_list
from fe._core.modes import Phase
from fe._core.part import made_at
from fe.backend._dispatch import mask_of, to_number
from fe.slicer.slicer import Joiner, Slicer, check_counts, same_kind

Batch = dict[str, Any]


def forward_slicers(slicers: Sequence[Slicer], data: Mapping[str, Any]) -> list[Batch]:
    """Cut a batch into a list of batches. Each holds one piece of every sliced key, and the other keys whole.

    Args:
        slicers: The slicers to apply, whatever their mode. All must make the same number of pieces.
        data: The batch.
    """
    slicers = to_list(slicers)
    pieces: dict[str, Sequence[Any]] = {}
    _check_sliced(slicers, data.keys())
    for slicer in slicers:
        if keys := slicer.slice_inputs:
            cut = slicer.slice_batches(tuple(data[key] for key in keys))
            pieces.update({key: [piece[index] for piece in cut] for index, key in enumerate(keys)})
    check_counts({key: len(found) for key, found in pieces.items()}, slicers)
    return [{**data, **dict(zip(pieces, row, strict=True))} for row in zip(*pieces.values(), strict=True)] or [{**data}]


def reverse_slicers(
    slicers: Sequence[Slicer], data: Iterable[Mapping[str, Any]], original_data: Mapping[str, Any] | None = None
) -> Batch:
    """Join a list of batches into one: `original_data`, with each key that a slicer unslices added or replaced.

    Args:
        slicers: The slicers to apply, whatever their mode. They pass over keys that the pieces do not have.
        data: The pieces, in the order that `forward_slicers` gave them, with whatever was computed from each.
        original_data: The batch before it was cut. Without it, the result has only the joined keys.
    """
    original_data = original_data or {}
    return {**original_data, **_join(to_list(slicers), data, original_data)}


def run_sliced(slicers: Sequence[Slicer], batch: Batch, step: Callable[[Batch], Batch]) -> Batch:
    """Call `step` on each piece of `batch`, and return the keys that `slicers` join. Uncut, it returns them all."""
    if not _cut_anything(slicers):  # Such as a MeanUnslicer, in a mode in which the slicer beside it rests.
        return step(batch)
    # To join what the same slicer cut, and the step did not change, would only rebuild the batch.
    borrowed = {key for slicer in slicers for key in slicer.unslice_inputs if key not in slicer.slice_inputs}

    def results() -> Iterator[Batch]:
        for piece in forward_slicers(slicers, batch):
            yield {key: piece[key] for key in piece if key in borrowed} | step(piece)

    return _join(slicers, results(), batch)


def check_slicers(
    slicers: Sequence[Slicer], available_before: Set[str], produced: Set[str], wanted: Set[str], phase: Phase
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
    _check_sliced(slicers, available_before, when, produced)
    joined = _owners(slicers, "unslice", when)
    if not _cut_anything(slicers):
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


def _cut_anything(slicers: Sequence[Slicer]) -> bool:
    return any(slicer.slice_inputs for slicer in slicers)


def _check_sliced(
    slicers: Sequence[Slicer], available: Set[str], when: str = "", produced: Set[str] = frozenset()
) -> None:
    for key, slicer in _owners(slicers, "slice", when).items():
        if key not in available:
            hint = " Slicers run before the Network's ops." if key in produced else did_you_mean(key, available)
            raise GraphError(
                f"{type(slicer).__name__} slices {key!r}{when}, but the batch does not hold it.\n"
                f"Keys at that point: {', '.join(sorted(available)) or 'none'}.{hint}\n{made_at(slicer)}"
            )


def _owners(slicers: Sequence[Slicer], verb: str, when: str = "") -> dict[str, Slicer]:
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


def _join(slicers: Sequence[Slicer], pieces: Iterable[Mapping[str, Any]], original: Mapping[str, Any]) -> Batch:
    owners = _owners(slicers, "unslice")
    joiners: dict[str, Joiner] = {}
    for index, piece in enumerate(pieces):
        for key, slicer in owners.items():
            with _naming(key, slicer):
                if key in piece and not index:
                    joiners[key] = slicer._joiner(key, original)
                    if mask_of(piece[key]) is not None:
                        joiners[key] = _Masked(joiners[key], slicer._joiner(key, original))
                if (key in piece) != (key in joiners):
                    raise DataError(f"Only some of the pieces hold {key!r}, so it cannot be joined.")
                if key in piece:
                    joiners[key].add(piece[key])
    joined = {}
    for key, joiner in joiners.items():
        with _naming(key, owners[key]):
            joined[key] = joiner.result()
    return joined


class _Masked:
    """Joins pieces that have a Keras mask. A position counts if it did in any piece."""

    def __init__(self, values: Joiner, masks: Joiner) -> None:
        self._values = values
        self._masks = masks

    def add(self, piece: Any) -> None:
        mask, shape = to_number(mask_of(piece)), tuple(piece.shape)
        self._spread = len(shape) - mask.ndim
        self._values.add(piece)
        spread = np.broadcast_to(mask.reshape(mask.shape + (1,) * self._spread), shape)
        self._masks.add(same_kind(spread.astype(np.float32), piece, "float32"))

    def result(self) -> Any:
        joined, mask = self._values.result(), to_number(self._masks.result()) > 0
        for _ in range(self._spread):
            if mask.ndim and (mask == mask[..., :1]).all():
                mask = mask[..., 0]
        joined._keras_mask = same_kind(mask, joined, "bool")
        return joined


@contextmanager
def _naming(key: str, slicer: Slicer) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"While unslicing {key!r}. {made_at(slicer)}")
        raise
