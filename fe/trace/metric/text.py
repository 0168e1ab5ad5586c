"""Metrics of language models and of generated text."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, GraphError, check_count
from fe._core.keys import Keys, base_key
from fe._core.part import made_at
from fe._plan.spec import TraceSpec
from fe.backend._dispatch import mask_of, to_number
from fe.backend._labels import IGNORED, check_ignore_index
from fe.op.tensorop.loss import CrossEntropy
from fe.trace.metric._pairs import ragged
from fe.trace.metric.metric import Metric, State, outputs_per_ds
from fe.trace.trace import Trace


class Perplexity(Trace):
    """e to the power of the cross entropy, in which each scored token of the epoch weighs the same.

    It follows from the loss and its count of tokens, so no logit leaves the device.

    Args:
        loss_name: The key that a CrossEntropy without weights writes.
        mode: The modes to run in.
        output_name: The key to log. Each named data set also gets `key|ds_id`.
    """

    def __init__(self, loss_name: str, mode: Keys = ("eval", "test"), output_name: str = "perplexity") -> None:
        super().__init__(loss_name, output_name, mode)
        if len(self.inputs) != 1:
            raise ValueError(f"Perplexity takes the key of one loss, such as 'ce', but got {loss_name!r}.")

    def _bind(self) -> None:
        key = self.inputs[0]
        writers = [
            op for op in self.system.network.runtime.all_ops() if key in op.outputs and not op.__fe_spec__().body
        ]
        if not (
            writers and all(type(op) is CrossEntropy and len(op.inputs) == 2 and not op.class_weights for op in writers)
        ):
            raise GraphError(
                f"Perplexity needs the mean over tokens, so {key!r} must come from a CrossEntropy without weights. "
                f"Add such an op, if only with mode='!train'.\n{made_at(self)}"
            )

    def on_epoch_end(self, data: Data) -> None:
        loss = self.inputs[0]
        for key in [key for key in data if base_key(key) == loss]:
            with np.errstate(over="ignore"):
                data.write_with_log(self.outputs[0] + key.removeprefix(loss), float(np.exp(data[key])))

    def get_outputs(self, ds_ids: str | Iterable[str] | None) -> list[str]:
        return outputs_per_ds(self, ds_ids, self.outputs)

    def __fe_spec__(self) -> TraceSpec:
        def higher_is_better(key: str) -> bool | None:
            return False if base_key(key) in self.outputs else None

        monitors = frozenset(self.inputs)
        return replace(super().__fe_spec__(), monitors=monitors, bind=self._bind, higher_is_better=higher_is_better)


class BleuScore(Metric):
    """Corpus BLEU against one reference per sample, from 0 to 1, with sacreBLEU's default smoothing.

    Each sentence's own score is also written as a per-instance log.

    Args:
        true_key: The key of the references: (N, length) token ids, (N, length, vocabulary) scores, or strings, which
            are split at white space. A list may hold sentences of different lengths.
        pred_key: The key of the predictions, in any of the same forms.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        output_name: The key to log.
        n_gram: The longest run of tokens to match.
        per_ds: Whether to also log a result for each named data set.
        pad_id: The token that is stripped from both ends of each sentence. None strips nothing.
        end_id: The token that ends a sentence: it, and whatever follows, is dropped.
        ignore_index: A token that is dropped wherever it stands. None drops none. Any other negative one is refused.
    """

    higher_is_better = True

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str = "bleu_score",
        n_gram: int = 4,
        per_ds: bool = True,
        *,
        pad_id: int | None = 0,
        end_id: int | None = None,
        ignore_index: int | None = IGNORED,
    ) -> None:
        super().__init__((true_key, pred_key), output_name, mode, ds_id, per_ds)
        self._orders = range(1, check_count("n_gram", n_gram) + 1)
        self._pad_id, self._end_id = pad_id, end_id
        self._ignore_index = check_ignore_index(ignore_index)

    def measure(self, data: Data) -> State:
        true, pred = (data[key] for key in self.inputs)
        mask = mask_of(pred)
        aligned = mask is not None and tuple(getattr(true, "shape", ())[:2]) == tuple(pred.shape[:2])
        references = [self._tokens(self.inputs[0], row) for row in ragged(true, mask if aligned else None)]
        predictions = [self._tokens(self.inputs[1], row) for row in ragged(pred, mask)]
        kinds = {isinstance(tokens[0], str) for tokens in references + predictions if tokens}
        if len(references) != len(predictions) or len(kinds) > 1:
            raise DataError(
                f"BleuScore needs one prediction for each reference, with both as text or both as token ids, but "
                f"{self.inputs} hold {len(references)} and {len(predictions)} sentences, the first of which are "
                f"{references[:1]} and {predictions[:1]}.\n{made_at(self)}"
            )
        matched, proposed = np.zeros((2, len(references), len(self._orders)), np.int64)
        for row, (reference, prediction) in enumerate(zip(references, predictions, strict=True)):
            for order in self._orders:
                grams = _grams(prediction, order)
                matched[row, order - 1] = (grams & _grams(reference, order)).total()
                proposed[row, order - 1] = grams.total()
        lengths = [len(reference) for reference in references]
        # A sentence shorter than n_gram is scored on the orders that it has.
        scores = [_bleu(m[p > 0], p[p > 0], length) for m, p, length in zip(matched, proposed, lengths, strict=True)]
        data.write_per_instance_log(self.outputs[0], np.array(scores))
        return {"matched": matched.sum(0), "proposed": proposed.sum(0), "reference_length": sum(lengths)}

    def result(self, state: State) -> float:
        return _bleu(state["matched"], state["proposed"], state["reference_length"])

    def _tokens(self, key: str, sentence: Any) -> list[Any]:
        if isinstance(sentence, str | bytes):
            return (sentence.decode() if isinstance(sentence, bytes) else str(sentence)).split()
        ids = to_number(sentence)
        if ids.ndim == 2:
            ids = ids.argmax(1) if ids.shape[1] > 1 else ids[:, 0]
        if ids.ndim != 1 or (ids.dtype.kind == "f" and (ids != np.rint(ids)).any()):
            raise DataError(
                f"BleuScore takes each sentence as a string, whole token ids or (length, vocabulary) scores, but "
                f"{key!r} holds one of shape {ids.shape} and type {ids.dtype}.\n{made_at(self)}"
            )
        tokens = [token for token in ids.tolist() if token != self._ignore_index]
        if self._end_id in tokens:
            del tokens[tokens.index(self._end_id) :]
        kept = [place for place, token in enumerate(tokens) if token != self._pad_id]
        if key == self.inputs[0] and ids.dtype.kind in "if" and any(tokens[place] < 0 for place in kept):
            raise DataError(
                f"BleuScore found the token {min(tokens[place] for place in kept)} in {key!r}. If that is padding, "
                f"pass it as pad_id or as ignore_index.\n{made_at(self)}"
            )
        return tokens[kept[0] : kept[-1] + 1] if kept else []


def _grams(tokens: list[Any], order: int) -> Counter[tuple[Any, ...]]:
    return Counter(zip(*(tokens[start:] for start in range(order)), strict=False))


def _bleu(matched: np.ndarray, proposed: np.ndarray, reference_length: int) -> float:
    if not reference_length and not proposed.any():
        return math.nan
    if not matched.any() or not proposed.all():
        return 0.0
    # The first order without a match counts half a match, the next a quarter, and so on.
    smoothed = np.where(matched > 0, matched, 0.5 ** np.cumsum(matched == 0))
    brevity = min(0, 1 - reference_length / proposed[0])
    return math.exp(brevity + np.log(smoothed / proposed).mean())
