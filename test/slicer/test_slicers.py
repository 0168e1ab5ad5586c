import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fe import DataError, GraphError
from fe._core.modes import Phase
from fe._plan.slicing import check_slicers
from fe.backend._dispatch import framework_name, get_framework
from fe.slicer import AxisSlicer, MeanUnslicer, Slicer, SlidingSlicer, forward_slicers, reverse_slicers
from fe.slicer._run import run_sliced
from fe.util import to_number

ROW = np.arange(1, 8, dtype=np.float32)[None]


@pytest.fixture(params=[None, "torch", "tf"])
def kind(request):
    return request.param


def native(kind, array):
    return get_framework(kind).to_host(array) if kind else array


def windows(slicer, x=ROW):
    return [to_number(piece["x"]).tolist() for piece in forward_slicers([slicer], {"x": x})]


def through(slicer, x, fn=lambda x: x):
    return run_sliced([slicer], {"x": x}, lambda piece: {"out": fn(piece["x"])})["out"]


def sliding(*args, **kwargs):
    return SlidingSlicer(*args, slice="x", unslice="out", **kwargs)


@pytest.mark.parametrize(
    ("pad_mode", "last"),
    [("drop", None), ("partial", [7]), ("constant", [7, -1, -1]), ("nearest", [7, 7, 7]), ("mirror", [7, 6, 5])],
)
def test_the_last_window_follows_pad_mode(kind, pad_mode, last):
    slicer = sliding((-1, 3), pad_mode=pad_mode, pad_val=-1)
    assert windows(slicer, native(kind, ROW)) == [[[1, 2, 3]], [[4, 5, 6]]] + ([[last]] if last else [])
    joined = through(slicer, native(kind, ROW))
    assert framework_name(joined) == kind
    assert to_number(joined).dtype == np.float32
    assert to_number(joined).tolist() == [[1, 2, 3, 4, 5, 6, 7 if last else -1]]


def test_overlaps_are_averaged_or_summed():
    def first(x):
        return np.full_like(x, x[0, 0])

    assert through(sliding((-1, 3), (-1, 2)), ROW, first).tolist() == [[1, 1, 2, 3, 4, 5, 5]]
    assert through(sliding((-1, 3), (-1, 2), unslice_mode="sum"), ROW, first).tolist() == [[1, 1, 4, 3, 8, 5, 5]]


def test_integers_do_not_overflow_in_overlaps(kind):
    x = native(kind, np.full((1, 3), 200, np.uint8))
    mean, total = (to_number(through(sliding((1, 2), (1, 1), unslice_mode=mode), x)) for mode in ("avg", "sum"))
    assert (mean.tolist(), mean.dtype) == ([[200, 200, 200]], np.uint8)
    assert total.tolist() == [[200, 400, 200]]


def test_gaps_between_windows_hold_pad_val():
    assert through(sliding((-1, 2), (-1, 4), "constant", 9), ROW).tolist() == [[1, 2, 9, 9, 5, 6, 9]]


@given(
    axes=st.lists(st.tuples(st.integers(1, 7), st.integers(1, 8), st.integers(1, 8)), min_size=1, max_size=3),
    pad_mode=st.sampled_from(["partial", "constant", "nearest", "mirror"]),
    squeeze=st.booleans(),
)
def test_windows_that_leave_no_gap_give_the_input_back(axes, pad_mode, squeeze):
    shape, window, strides = zip(*axes, strict=True)
    x = np.arange(np.prod(shape)).reshape(shape)
    slicer = sliding(window, np.minimum(window, strides).tolist(), pad_mode, squeeze_window=squeeze)
    np.testing.assert_array_equal(through(slicer, x), x, strict=True)


@pytest.mark.parametrize("channels", [-1, 3])
def test_a_result_may_have_its_own_channel_count(channels):
    rng = np.random.default_rng(0)
    x, mix = rng.random((2, 9, 11, 3)), rng.random((3, 5))
    slicer = sliding((-1, 4, 4, channels), (-1, 3, 2, channels), "mirror")
    np.testing.assert_allclose(through(slicer, x, lambda x: x @ mix), x @ mix)


def test_squeeze_window_drops_only_axes_of_size_one(kind):
    x = native(kind, np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4))
    slicer = sliding((-1, 1, 3, 2), squeeze_window=True)
    assert [np.shape(piece) for piece in windows(slicer, x)] == [(1, 3, 2)] * 4
    np.testing.assert_array_equal(through(slicer, x), x)


def test_a_second_slicer_joins_a_key_of_another_rank():
    x = np.random.default_rng(0).random((2, 3, 4, 6))
    slicers = [
        SlidingSlicer((-1, -1, 2, 3), slice="x", unslice=None),
        SlidingSlicer((-1, 2, 3), unslice="label", unslice_shape=(-1, 4, 6)),
    ]
    joined = run_sliced(slicers, {"x": x}, lambda piece: {"label": piece["x"].argmax(1)})
    np.testing.assert_array_equal(joined["label"], x.argmax(1))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_axis_slicer_unstacks_and_stacks(kind, axis):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    slicers, batch = [AxisSlicer(axis, slice="x")], {"x": native(kind, x), "id": 5}
    pieces = forward_slicers(slicers, batch)
    np.testing.assert_array_equal([to_number(piece["x"]) for piece in pieces], np.moveaxis(x, axis, 0))
    assert all(piece["id"] == 5 for piece in pieces)
    joined = reverse_slicers(slicers, [{"x": piece["x"] * 2} for piece in pieces], batch)
    assert (framework_name(joined["x"]), joined["id"]) == (kind, 5)
    np.testing.assert_array_equal(joined["x"], x * 2)


def test_mean_unslicer(kind):
    pieces = [{"loss": native(kind, np.array(n, np.float32)), "n": native(kind, np.array([n]))} for n in (1, 2, 4, 4)]
    joined = reverse_slicers([MeanUnslicer(["loss", "n", "absent"])], pieces, {})
    assert {key: to_number(value).tolist() for key, value in joined.items()} == {"loss": 2.75, "n": [2.75]}
    assert framework_name(joined["loss"]) == kind


def test_a_run_returns_only_what_the_step_gave_and_a_slicer_joins():
    slicers = [AxisSlicer(1, slice="x"), MeanUnslicer("mean")]
    joined = run_sliced(slicers, {"x": ROW}, lambda piece: {"mean": piece["x"], "other": 1})
    assert {key: value.tolist() for key, value in joined.items()} == {"mean": [4]}


def test_with_nothing_to_slice_the_step_runs_as_usual():
    check_slicers([MeanUnslicer("loss")], {"x"}, {"loss", "out"}, {"out"}, Phase("train"))
    assert run_sliced([MeanUnslicer("loss")], {"x": 1}, lambda batch: {"out": batch["x"]}) == {"out": 1}


def test_a_subclass_defines_its_own_pieces():
    class Flips(Slicer):
        def _slice_batch(self, batch):
            return [batch, batch[:, ::-1]]

        def _unslice_batch(self, slices, key):
            return slices[0] + slices[1][:, ::-1]

    assert through(Flips("x", "out"), ROW, np.atleast_2d).tolist() == (2 * ROW).tolist()
    with pytest.raises(TypeError, match="must define _slice_batch"):
        Slicer("x")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AxisSlicer(1), "no keys"),
        (lambda: sliding((0, 2)), "at least 1"),
        (lambda: sliding((-1, 2), (2,)), "each of the 2 axes"),
        (lambda: sliding((-1, 2), pad_mode="miror"), "Did you mean 'mirror'"),
        (lambda: SlidingSlicer((-1, 2), unslice="out"), "unslice_shape"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("slicer", "fn", "message"),
    [
        (sliding((3,)), None, "the batch axis too"),
        (sliding((-1, 8), pad_mode="drop"), None, "would drop everything"),
        (sliding((-1, 3)), lambda x: x[:, :2], r"shape \(1, 2\) for a window of shape \(1, 3\)"),
        (sliding((-1, 3)), np.mean, "MeanUnslicer"),
        (sliding((-1, 3), pad_mode="drop", unslice_shape=(1, 9)), np.copy, "got 2 pieces.*room for 3"),
        (sliding((-1, 3), pad_mode="drop", pad_val=-1), lambda x: x.astype(np.uint8), "does not fit into uint8"),
        (AxisSlicer(2, "x", "out"), None, "axis 2"),
        (AxisSlicer(1, "x", "out"), np.mean, "MeanUnslicer"),
    ],
)
def test_values_that_do_not_fit_name_the_key_and_the_slicer(slicer, fn, message):
    with pytest.raises(DataError, match=message) as caught:
        through(slicer, ROW, fn)
    assert "slicing '" in caught.value.__notes__[0]
    assert __file__ in caught.value.__notes__[0]


def test_keys_must_make_the_same_number_of_pieces():
    with pytest.raises(DataError, match="'x' into 7, 'y' into 1"):
        forward_slicers([AxisSlicer(1, "x"), AxisSlicer(0, "y")], {"x": ROW, "y": ROW})


@pytest.mark.parametrize(
    ("slicers", "message"),
    [
        ([AxisSlicer(1, "imag", "pred")], "slices 'imag' in eval mode, epoch 2(.|\n)*Did you mean 'image'"),
        ([AxisSlicer(1, "pred")], "before the Network's ops"),
        ([AxisSlicer(1, "image", "pred"), AxisSlicer(2, "image")], "Two slicers slice 'image'"),
        ([AxisSlicer(1, "image", "pred"), MeanUnslicer("pred")], "Two slicers unslice 'pred'"),
        ([AxisSlicer(1, "image")], r"MeanUnslicer\(unslice='pred'\)"),
        ([AxisSlicer(1, "image", "perd")], "unslices 'perd', which nothing writes"),
    ],
)
def test_keys_are_checked(slicers, message):
    with pytest.raises(GraphError, match=message) as caught:
        check_slicers(slicers, {"image", "y"}, {"pred", "hidden"}, {"pred", "y"}, Phase("eval", 2))
    assert __file__ in str(caught.value)
