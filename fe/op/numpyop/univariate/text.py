"""Ops that turn text into sequences of numbers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_count
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.univariate._base import (
    ColumnOp,
    SampleOp,
)


class Tokenize(SampleOp):
    """Split text into a list of tokens.

    Args:
        tokenize_fn: A function from a string to its tokens. None splits at white space.
        to_lower_case: Whether to put the text in lower case first.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        tokenize_fn: Callable[[str], Any] | None = None,
        to_lower_case: bool = False,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if tokenize_fn is not None:
            if not callable(tokenize_fn):
                raise TypeError(f"tokenize_fn must be a function or None, but got {tokenize_fn!r}.")
            self._draws_from_host = True
        self._tokenize = str.split if tokenize_fn is None else tokenize_fn
        self._lower = to_lower_case

    def _convert(self, value: Any) -> Any:
        text = value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
        if isinstance(text, bytes):
            text = text.decode()
        if not isinstance(text, str):
            raise DataError(f"Tokenize takes a string, but got {value!r}. Fill in or remove samples without text.")
        return self._tokenize(text.lower() if self._lower else text)


class WordtoId(SampleOp):
    """Turn a list of tokens into an array of their numbers.

    Args:
        mapping: A dict from token to number, or a function from a list of tokens to a list of numbers. To give unknown
            tokens a number, pass a `collections.defaultdict`.
    """

    def __init__(
        self,
        mapping: Mapping[Any, int] | Callable[[list[Any]], Any],
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if callable(mapping):
            self._draws_from_host = True
        elif not isinstance(mapping, Mapping):
            raise TypeError(f"mapping must be a dict or a function, but got a {type(mapping).__name__}.")
        self._mapping = mapping

    def _convert(self, value: Any) -> np.ndarray:
        tokens = value.tolist() if isinstance(value, np.ndarray) else value
        if callable(self._mapping):
            ids = self._mapping(tokens)
        else:
            try:
                ids = [self._mapping[token] for token in tokens]
            except KeyError as error:
                raise DataError(
                    f"WordtoId has no number for {error.args[0]!r}. Put Tokenize before it, and for unknown tokens "
                    "pass mapping=collections.defaultdict(lambda: unknown_id, vocabulary)."
                ) from None
        array = np.asarray(ids)
        return array if array.size else array.astype(np.int64)


class PadSequence(ColumnOp):
    """Pad each sample's first axis to `max_len`, or keep its first `max_len` items.

    Args:
        value: What to pad with.
        append: Whether the padding goes after the sequence, or else before it.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        max_len: int,
        value: str | float = 0,
        append: bool = True,
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._length = check_count("max_len", max_len)
        self._value = np.asarray(value)
        self._append = append

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        if batch.ndim < 2:
            raise DataError("PadSequence takes a sequence, but got a single value. Split text with Tokenize first.")
        kept = batch[:, : self._length]
        padded = np.full((len(batch), self._length, *batch.shape[2:]), self._value, self._common_type(batch))
        start = 0 if self._append else self._length - kept.shape[1]
        padded[:, start : start + kept.shape[1]] = kept
        return padded

    def _common_type(self, batch: np.ndarray) -> np.dtype:
        """The sequence's own type, unless that cannot hold the padding."""
        value = self._value
        if not batch.size and batch.dtype == np.float64:  # An empty list, whose type is NumPy's guess.
            return value.dtype
        if batch.dtype.kind != "O" and (batch.dtype.kind in "US") != (value.dtype.kind in "US"):
            raise DataError(
                f"PadSequence cannot pad {batch.dtype} values with {value.item()!r}. "
                "Pad tokens with a string, and numbers with a number."
            )
        with np.errstate(invalid="ignore"):
            fits = batch.dtype.kind == "f" or value.astype(batch.dtype) == value
        return batch.dtype if fits else np.promote_types(batch.dtype, value.dtype)
