"""Documents as the tokens that a causal language model learns from."""

import bisect
import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_choice, check_count, did_you_mean, warn
from fe._core.files import PathLike
from fe._core.tokens import end_token, tokens_of
from fe.backend._labels import IGNORED
from fe.dataset.dataset import FEDataset, InMemoryDataset
from fe.dataset.numpy_dataset import NumpyDataset, is_table
from fe.dataset.sharded_dataset import ShardedDataset

_PADDING = {"input_ids": 0, "position_ids": 0, "labels": IGNORED}


class TextDataset(InMemoryDataset):
    """Tokenizes documents once, into the keys `input_ids`, `position_ids` and `labels` that `CausalLM` reads.

    A document is its prompt, its text and the end token. `labels` is `input_ids`, with -100 for the prompt and for the
    first token, which nothing predicts. `position_ids` counts from 0 in each document.

    Args:
        data: JSON Lines or other files, named as for `ShardedDataset`; or a data set, a table or a dict of columns.
        tokenizer: A Hugging Face tokenizer.
        max_length: The most tokens in a sample.
        text: The key of the text to learn.
        prompt: The key of the text before it, which is read but not scored. Nothing is put between the two.
        pack: Fill each sample with whole documents, and pad it to `max_length`. Otherwise a sample is one document,
            which keeps the other keys of its row, and needs `Batch(pad_value=0)`.
        overflow: What becomes of a longer document: "raise"; "truncate", which warns of what is lost; or "split",
            into pieces that score each token once.
    """

    def __init__(
        self,
        data: PathLike | Iterable[PathLike] | FEDataset | Mapping[str, Any],
        tokenizer: Any,
        max_length: int,
        *,
        text: str = "text",
        prompt: str | None = None,
        pack: bool = False,
        overflow: str = "raise",
    ) -> None:
        end, length = end_token(tokenizer), check_count("max_length", max_length, 2)
        check_choice("pack", pack, (True, False))
        check_choice("overflow", overflow, ("raise", "truncate", "split"))
        if text == prompt:
            raise ValueError(f"text and prompt are both {text!r}. To learn all of a text, leave prompt out.")
        source = _as_dataset(data)
        if isinstance(source, ShardedDataset):
            self.__fe_path__ = source.files
        texts = tokens_of(tokenizer, _texts(source, text, "text"), begins=prompt is None)
        prompts = tokens_of(tokenizer, _texts(source, prompt, "prompt"), begins=True) if prompt else [[]] * len(texts)
        pieces, rows, too_long = [], [], []
        for row, (before, own) in enumerate(zip(prompts, texts, strict=True)):
            ids = np.array([*before, *own, *[end] * (own[-1:] != [end])], np.int64)
            if len(ids) > length and overflow == "raise":
                raise DataError(
                    f"{_place(source, row)} has {len(ids)} tokens, but max_length is {length}. Raise that, or pass "
                    "overflow='split' or overflow='truncate'."
                )
            too_long += [row] * (len(ids) > length)
            for piece in _pieces(ids[:length] if overflow == "truncate" else ids, len(before), length):
                pieces.append(piece)
                rows.append(row)
        if too_long and overflow == "truncate":
            warn(f"TextDataset cut {len(too_long)} of {len(texts)} documents to {length} tokens.")
        if lost := sorted(set(range(len(texts))) - set(rows)):
            warn(f"TextDataset left out {len(lost)} document(s) with no token to score: see {_place(source, lost[0])}.")
        if pack:
            self._set_columns(_packed(pieces, length))
            return
        others = {key: source._values_of(key) for key in source.__fe_keys__() if key not in _PADDING}
        columns = {key: [values[row] for row in rows] for key, values in others.items()}
        self._set_columns(columns | {key: [piece[key] for piece in pieces] for key in _PADDING})


def _as_dataset(data: Any) -> FEDataset:
    if isinstance(data, FEDataset):
        return data
    return NumpyDataset(data) if isinstance(data, Mapping) or is_table(data) else ShardedDataset(data)


def _place(source: FEDataset, row: int) -> str:
    return source.__fe_describe__(row) or f"Document {row}"


def _texts(source: FEDataset, key: str, argument: str) -> list[str]:
    if key not in (keys := source.__fe_keys__()):
        raise DataError(f"The data has no key {key!r}, only {keys}.{did_you_mean(key, keys)} Name one as {argument}=.")
    values = source._values_of(key)
    if len(values) != len(source):  # Some rows lack the key.
        values = [source[row].get(key) for row in range(len(source))]
    for row, value in enumerate(values):
        if not isinstance(value, str):
            found = "nothing" if value is None else f"a {type(value).__name__}"
            raise DataError(f"{_place(source, row)} has {found} under {key!r}, where text is needed.")
    return list(map(str, values))


def _pieces(ids: np.ndarray, unscored: int, length: int) -> Iterator[dict[str, np.ndarray]]:
    """Each begins with the last token of the one before, which predicts its second. One with no label is left out."""
    for start in range(0, len(ids) - 1, length - 1):
        own = ids[start : start + length]
        labels = own.copy()
        labels[: max(unscored - start, 1)] = IGNORED
        if labels[-1] != IGNORED:
            yield {"input_ids": own, "position_ids": np.arange(len(own), dtype=np.int64), "labels": labels}


def _packed(pieces: Sequence[Mapping[str, np.ndarray]], length: int) -> dict[str, np.ndarray]:
    """By best fit: from the longest down, each piece goes into the fullest row that has room for it."""
    sizes = [len(piece["input_ids"]) for piece in pieces]
    rows_with: dict[int, list[int]] = collections.defaultdict(list)
    rooms: list[int] = []
    places, count = [], 0
    for number in sorted(range(len(pieces)), key=lambda number: -sizes[number]):
        if (at := bisect.bisect_left(rooms, sizes[number])) < len(rooms):
            room = rooms[at]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[at]
        else:
            row, room, count = count, length, count + 1
        places.append((number, row, length - room))
        if not rows_with[left := room - sizes[number]]:
            bisect.insort(rooms, left)
        rows_with[left].append(row)
    columns = {key: np.full((count, length), value, np.int64) for key, value in _PADDING.items()}
    for number, row, start in places:
        for key, column in columns.items():
            column[row, start : start + sizes[number]] = pieces[number][key]
    return columns
