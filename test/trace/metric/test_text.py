import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from metric_runs import batch_sizes, check_every_way, native, score

from fe._core.data import Data
from fe._core.errors import DataError
from fe.trace.metric import BleuScore

sentences = st.lists(st.integers(1, 4), max_size=9)


@pytest.fixture(scope="module")
def sacrebleu():
    return pytest.importorskip("sacrebleu")


@given(st.lists(st.tuples(sentences, sentences), min_size=2, max_size=12), batch_sizes, st.integers(1, 4))
def test_matches_sacrebleu(sacrebleu, pairs, batch_size, n_gram):
    ids = [list(side) for side in zip(*pairs, strict=True)]
    text = [[" ".join(map(str, sentence)) for sentence in side] for side in ids]
    padded = [np.array([sentence + [0] * (9 - len(sentence)) for sentence in side]) for side in ids]
    expected = sacrebleu.BLEU(tokenize="none", max_ngram_order=n_gram).corpus_score(text[1], [text[0]]).score / 100
    expected = expected if any(map(any, ids)) else np.nan
    for true, pred in (ids, text, padded, (padded[0], np.eye(5)[padded[1]])):
        check_every_way(lambda: BleuScore("y", "p", n_gram=n_gram), true, pred, batch_size, expected)

    data = Data({"y": text[0], "p": text[1]})
    BleuScore("y", "p", n_gram=n_gram).on_batch_end(data)
    single = sacrebleu.BLEU(tokenize="none", max_ngram_order=n_gram, effective_order=True)
    expected = [single.sentence_score(pred, [true]).score / 100 for true, pred in zip(*text, strict=True)]
    expected = np.where([any(pair) for pair in pairs], expected, np.nan)
    np.testing.assert_allclose(data.read_per_instance_logs()["bleu_score"], expected, atol=1e-9)


def test_what_follows_the_end_token_is_dropped(framework):
    true, pred = (native(framework, np.array([x])) for x in ([0, 1, 2, 3, 9, -1], [-1, 0, 1, 2, 3, 9, 5, 5]))
    assert score(BleuScore("y", "p", pad_id=-1, end_id=9), true, pred) == 1


def test_inputs_that_could_never_match_are_refused():
    with pytest.raises(DataError, match="both as text"):
        score(BleuScore("y", "p"), ["1 2"], np.array([[1, 2]]))
    with pytest.raises(DataError, match="whole token ids"):
        score(BleuScore("y", "p"), np.array([[1, 2]]), np.array([[0.3, 0.7]]))
