"""Check a Network's slicers, and run its step on their pieces."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe._core.keys import to_list
from fe._core.part import made_at
from fe._plan.slicing import check_sliced, cut_anything, owners_of
from fe.backend._dispatch import mask_of, set_mask, to_number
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
    check_sliced(slicers, data.keys())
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
    if not cut_anything(slicers):  # Such as a MeanUnslicer, in a mode in which the slicer beside it rests.
        return step(batch)
    # To join what the same slicer cut, and the step did not change, would only rebuild the batch.
    borrowed = {key for slicer in slicers for key in slicer.unslice_inputs if key not in slicer.slice_inputs}

    def results() -> Iterator[Batch]:
        for piece in forward_slicers(slicers, batch):
            yield {key: piece[key] for key in piece if key in borrowed} | step(piece)

    return _join(slicers, results(), batch)


def _join(slicers: Sequence[Slicer], pieces: Iterable[Mapping[str, Any]], original: Mapping[str, Any]) -> Batch:
    owners = owners_of(slicers, "unslice")
    joiners: dict[str, Joiner] = {}
    for index, piece in enumerate(pieces):
        for key, slicer in owners.items():
            with _naming(key, slicer):
                if key in piece and not index:
                    joiners[key] = slicer.__fe_joiner__(key, original)
                    if mask_of(piece[key]) is not None:
                        joiners[key] = _Masked(joiners[key], slicer.__fe_joiner__(key, original))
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
        return set_mask(joined, same_kind(mask, joined, "bool"))


@contextmanager
def _naming(key: str, slicer: Slicer) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"While unslicing {key!r}. {made_at(slicer)}")
        raise
