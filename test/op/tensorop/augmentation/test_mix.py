import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from libraries import LIBRARIES, array, close, native_layout, normal, run

import fe
from fe._core.seeds import set_seed
from fe.op.tensorop.augmentation import CutMixBatch, MixUpBatch
from fe.op.tensorop.meta import Repeat

KEYS = ("x", "y")


def mix(library, op, *arrays, state=None):
    return run(library, lambda *data: op.forward(list(data), state or {}), *arrays)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("shared", [False, True])
def test_mixup_blends_data_and_labels_alike(library, shared):
    x = normal(6, 2, 3)
    mixed, labels = mix(library, MixUpBatch(KEYS, KEYS, shared_beta=shared), x, np.eye(6, dtype="uint8"))
    close(mixed, np.tensordot(labels, x, 1))
    kept = labels.diagonal()
    close(labels, np.diag(kept) + np.roll(np.diag(1 - kept), -1, 1))
    assert (kept >= 0.5).all()
    assert len(set(kept)) == (1 if shared else 6)


def test_mixup_draws_from_its_beta_distribution(framework):
    set_seed(0)
    (mixed,) = mix(framework, MixUpBatch("x", "x", alpha=3), np.arange(4000) % 2)
    assert scipy.stats.kstest(np.abs(mixed - 0.5) + 0.5, lambda v: 2 * scipy.stats.beta.cdf(v, 3, 3) - 1).pvalue > 1e-3


@given(st.sampled_from(LIBRARIES), st.lists(st.integers(1, 9), min_size=2, max_size=3), st.integers(0, 999))
def test_cutmix_pastes_one_box_into_images_and_masks_and_weighs_labels_by_it(library, sides, seed):
    set_seed(seed)
    ids = np.arange(3, dtype="uint8").reshape(3, *[1] * len(sides)) * np.ones(sides, "uint8")
    images = native_layout(library, np.stack([ids, ids], -1))
    keys = ("x", "y", "mask")
    mixed, labels, masks = mix(library, CutMixBatch(keys, keys), images, np.eye(3, dtype="f"), ids)
    box = masks[0] != 0
    assert mixed.dtype == masks.dtype == np.uint8
    close(masks, np.where(box, np.roll(ids, 1, 0), ids))
    close(mixed, native_layout(library, np.stack([masks, masks], -1)))
    close(labels, (1 - box.mean()) * np.eye(3) + box.mean() * np.roll(np.eye(3), 1, 0))
    assert not box.any() or np.prod(np.ptp(np.argwhere(box), axis=0) + 1) == box.sum()


def test_cutmix_boxes_have_the_expected_mean_area():
    """A side s, cut off at the edges, keeps s - s**2 / 4 on average. With s**2 uniform, the area's mean is 77 / 240."""
    set_seed(0)
    op, images = CutMixBatch(KEYS, KEYS), np.zeros((2, 32, 32, 1), "f")
    areas = [op.forward([images, np.float32([0, 1])], {})[1][0] for _ in range(1000)]
    assert np.mean(areas) == pytest.approx(77 / 240, abs=0.02)


@pytest.mark.parametrize("kind", [MixUpBatch, CutMixBatch])
def test_a_loaded_state_repeats_the_draws_even_inside_a_compiled_loop(framework, kind):
    def network():
        return fe.Network([Repeat(kind(KEYS, KEYS), lambda y: fe.backend.reduce_sum(y) > 0, 3)], framework=framework)

    batch = {"x": normal(4, 16, 16, 16), "y": np.eye(4, dtype="f")}
    first, second = network(), network()
    earlier = array(first.transform(batch, "train")["y"])
    second.load_state_dict(first.state_dict())
    later = array(first.transform(batch, "train")["y"])
    assert (array(second.transform(batch, "train")["y"]) == later).all()
    assert (earlier != later).any()


@pytest.mark.parametrize("kind", [MixUpBatch, CutMixBatch])
def test_warm_up_refuses_class_indices(framework, kind):
    with pytest.raises(ValueError, match="'y' holds class indices.*Onehot"):
        mix(framework, kind(KEYS, KEYS), normal(3, 4, 4, 4), [0, 1, 2], state={"warmup": True})


def test_bad_settings_are_explained():
    with pytest.raises(ValueError, match="alpha must be finite and above 0"):
        MixUpBatch(KEYS, KEYS, alpha=0)
    with pytest.raises(ValueError, match="one output for each"):
        CutMixBatch("x", ("x", "lambda"))
    with pytest.raises(ValueError, match="ExpandDims"):
        mix("numpy", CutMixBatch(KEYS, KEYS), normal(2, 4, 4), np.eye(2))
