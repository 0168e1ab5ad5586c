import csv
import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from served import Shift, X, by_hand, pictures, untrained
from tiny import mlp, weights

import fe
from fe._inference import Predictions
from fe.dataset import GeneratorDataset, NumpyDataset
from fe.op import numpyop, tensorop
from fe.op.numpyop import Batch, LambdaOp, NumpyOp, RemoveIf
from fe.op.numpyop.meta import Fuse, Sometimes
from fe.op.numpyop.multivariate import Resize
from fe.op.numpyop.univariate import Minmax, Onehot, ReadImage, ToFloat
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import EpochScheduler
from fe.slicer import AxisSlicer

IDS = [f"s{number}" for number in range(10)]
ROWS = [{"x": x, "id": name} for x, name in zip(X, IDS, strict=True)]


def close(found, expected):
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def passing(ops=(), data=None):
    """An Estimator whose Network hands `x` on as `out`."""
    return untrained(ops=ops, data=data, network=lambda _: [tensorop.LambdaOp(lambda x: x, "x", "out")])


def test_labels_are_not_needed_and_nothing_is_trained(framework):
    def network(model):
        loss = CrossEntropy(("y_pred", "y"), "ce", from_logits=True, mode=None, average_loss=False)
        return [
            tensorop.LambdaOp(lambda x: x, "x", "x"),
            ModelOp(model, "x", "y_pred"),
            loss,
            UpdateOp(model, "ce", mode=None),
        ]

    ops = [Fuse([Onehot("y", "y", 3), Shift(1, "x", "x")]), LambdaOp(lambda x: x * 9, "x", "x", mode="train")]
    estimator = untrained(framework, ops, network)
    before = weights(*estimator.network.models)
    results = estimator.predict(X)
    assert list(results) == ["y_pred"]
    close(results["y_pred"], by_hand(X + 1))
    assert estimator.predict({"x": X, "y": np.zeros(10, int)})["ce"].shape == (10,)
    assert_array_equal(weights(*estimator.network.models), before)
    with pytest.raises(fe.GraphError, match=r"Cannot predict 'ce': Onehot .* reads 'y', but the data has only 'x'"):
        estimator.predict(X, keys="ce")


def torch_loader():
    from torch.utils.data import DataLoader

    return DataLoader(ROWS, batch_size=3)


def tf_dataset():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices({"x": X, "id": IDS}).batch(3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"x": X.astype("f8"), "id": IDS},
        lambda: NumpyDataset({"x": X, "id": IDS}),
        lambda: ROWS,
        lambda: iter(ROWS),
        lambda: GeneratorDataset(itertools.cycle(ROWS), 10),
        lambda: pd.DataFrame({"x": list(X), "id": IDS}),
        lambda: pd.DataFrame({"a": X[:, 0], "id": IDS, "b": X[:, 1], "c": X[:, 2]}),
        torch_loader,
        tf_dataset,
    ],
)
def test_every_form_of_data_keeps_its_order_and_its_ids(make):
    results = untrained().predict(make(), keep="id")
    close(results["y_pred"], by_hand(X))
    assert results.to_pandas()["id"].tolist() == IDS


def test_files_of_arrays_and_tables(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "x.npz", x=X)
    pd.DataFrame(X, columns=list("abc")).to_csv(tmp_path / "x.v2.CSV", index=False, sep=";")
    pd.DataFrame({"x": list(X)}).to_parquet(tmp_path / "x.parquet")
    estimator = untrained()
    for path in tmp_path.iterdir():
        close(estimator.predict(path)["y_pred"], by_hand(X))
    (tmp_path / "x.npz").write_bytes((tmp_path / "x.npz").read_bytes()[:-9])
    with pytest.raises(fe.DataError, match="x.npz cannot be read"):
        estimator.predict(tmp_path / "x.npz")


@given(st.integers(1, 10), st.integers(1, 12))
def test_each_sample_gets_its_row_at_any_batch_size(count, size):
    estimator = untrained(ops=[RemoveIf(lambda x: x[0] > 0, inputs="x"), Batch(drop_last=True)])
    close(estimator.predict(list(X[:count]), batch_size=size)["y_pred"], by_hand(X[:count]))


def test_a_sample_that_is_removed_all_the_same_is_an_error():
    estimator = untrained(ops=[Sometimes(RemoveIf(lambda x: x[0] > 0, inputs="x"), 1.0)])
    with pytest.raises(fe.DataError, match="would not line up"):
        estimator.predict(X)


def test_a_stream_is_read_only_as_far_as_it_is_asked():
    taken = []
    endless = (taken.append(row) or row for row in itertools.cycle(X))
    first, second = itertools.islice(untrained().predict(endless, batch_size=3, stream=True), 2)
    close(np.concatenate([first["y_pred"], second["y_pred"]]), by_hand(X[:6]))
    assert len(taken) == 6


def test_workers_give_the_same_rows():
    estimator = untrained(ops=[Shift(1, "x", "x")])
    estimator.pipeline.num_process = 1
    close(estimator.predict(X)["y_pred"], by_hand(X + 1))


def test_an_op_on_an_image_and_its_absent_mask_still_handles_the_image(tmp_path):
    ops = [
        ReadImage(["x", "mask"], ["x", "mask"]),
        Resize(4, 4, image_in="x", mask_in="mask"),
        Minmax(["mask", "x"], ["mask", "x"]),
    ]
    alone = [ReadImage("x", "x"), Resize(4, 4, image_in="x"), Minmax("x", "x")]
    found, expected = (passing(each).predict(pictures(tmp_path, 5)) for each in (ops, alone))
    assert found["out"].shape == (5, 4, 4, 3)
    assert_array_equal(found["out"], expected["out"])


def test_an_op_that_changes_the_input_is_never_left_out_in_silence():
    with pytest.raises(fe.GraphError, match=r"NumpyOp \(pipeline op 1\) reads 'y'"):
        untrained(ops=[NumpyOp(["x", "y"], ["x", "y"])]).predict({"x": X})


def test_a_folder_stands_in_for_pixels_and_pixels_for_files(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 5, 6), np.uint8)
    for name, image in zip(("a.png", "b.PNG", "c.bmp"), pixels, strict=True):
        Image.fromarray(image).save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("no image")
    with pytest.warns(UserWarning, match="notes.txt"):
        results = passing([ToFloat("x", "x")], {"x": pixels}).predict(tmp_path)
    assert results["file"].tolist() == ["a.png", "b.PNG", "c.bmp"]
    close(results["out"], pixels / 255)
    reading = passing([ReadImage("x", "x", color_flag="gray")])
    assert_array_equal(reading.predict(pixels)["out"], pixels[..., None])
    assert_array_equal(reading.predict(tmp_path / "c.bmp")["out"], pixels[2:, ..., None])
    with pytest.raises(fe.DataError, match="image files cannot stand in"):
        passing(data={"x": pixels / 255}).predict(tmp_path / "a.png")


def test_a_table_finds_the_images_beside_it_rather_than_those_of_training(tmp_path):
    for folder, value in (("old", 10), ("new", 200)):
        (tmp_path / folder).mkdir()
        Image.new("L", (2, 2), value).save(tmp_path / folder / "1.png")
    (tmp_path / "new/list.csv").write_text("x\n1.png\n")
    results = passing([ReadImage("x", "x", parent_path=tmp_path / "old")]).predict(tmp_path / "new/list.csv")
    assert results["out"].min() == 200


def test_a_kept_column_of_paths_is_as_the_table_wrote_it(tmp_path):
    (tmp_path / "north").mkdir()
    for value in (1, 2, 3):
        Image.new("L", (2, 2), value).save(tmp_path / f"north/{value}.png")
    names = ["north\\1.png", "north/2.png", "./north/3.png"]
    (tmp_path / "list.csv").write_text("\n".join(["x", *names]))
    results = passing([ReadImage("x", "x")]).predict(tmp_path / "list.csv", keep="x", batch_size=2)
    assert (results["x"].tolist(), results["out"][:, 0, 0, 0].tolist()) == (names, [1, 2, 3])


def test_ragged_results_and_a_collate_fn():
    def collate(samples):
        return {"x": np.stack([sample["raw"] for sample in samples])}

    results = passing([Batch(pad_value=0)]).predict([[1], [2, 3], [4, 5, 6]], batch_size=2)
    assert [row.tolist() for row in results["out"]] == [[1], [2, 3], [4, 5, 6]]
    close(untrained(ops=[Batch(collate_fn=collate)]).predict({"raw": X})["y_pred"], by_hand(X))


def test_slicers_and_pops_run_without_the_label(framework):
    stack = np.stack([X, -X], 1)
    slicer = AxisSlicer(slice=["x", "y"], unslice=["y_pred", "y"], axis=1)
    estimator = untrained(framework, pops=numpyop.LambdaOp(np.abs, "y_pred", "size"), slicers=slicer)
    close(estimator.predict(stack)["size"], np.abs(by_hand(stack)))


def test_schedulers_and_ds_ids_choose_the_ops():
    ops = [EpochScheduler({1: Shift(1, "x", "x"), 2: Shift(2, "x", "x")}), LambdaOp(np.negative, "x", "x", ds_id="b")]
    pipeline = fe.Pipeline({"a": {"x": X}, "b": {"x": X}}, batch_size=4, ops=ops)
    estimator = fe.Estimator(pipeline, fe.Network(ModelOp(mlp("torch"), "x", "y_pred")), epochs=2)
    close(estimator.predict(X, ds_id="b")["y_pred"], by_hand(-X - 2))
    with pytest.raises(fe.GraphError, match="ds_id='a'"):
        estimator.predict(X)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (X[:0], {}, "empty"),
        (iter(()), {}, "empty"),
        (X[0], {}, "looks like one sample"),
        ({"X": X}, {}, "reads 'x', but the data has only 'X'. Did you mean 'X'"),
        (X, {"keys": "y_perd"}, "Did you mean 'y_pred'"),
        (X, {"keys": "mean"}, "no row for each sample"),
        (X, {"keep": "id"}, "keep names 'id'"),
        ({"x": X, "y_pred": X}, {"keep": "y_pred"}, "also predicted"),
        (X, {"batch_size": 0}, "at least 1"),
        (X[:, :2], {}, r"was float32\[3\] in training, and is float32\[2\] here"),
        (pd.DataFrame(np.ones((2, 4))), {}, "But it has 4"),
        ("no such folder", {}, "does not exist"),
        (None, {}, "got a NoneType"),
    ],
)
def test_mistakes_are_named(data, options, message):
    estimator = untrained(
        network=lambda m: [ModelOp(m, "x", "y_pred"), tensorop.LambdaOp(lambda y: y.mean(), "y_pred", "mean")]
    )
    with pytest.raises(Exception, match=message):
        estimator.predict(data, **options)


def test_a_table_has_a_column_for_each_class_and_no_formula(tmp_path):
    scores = np.array([[0.25, 0.75], [0.9, -0.1]], "f4")
    values = {
        "id": np.array(["=1+1", 'a,"b"\né']),
        "p": scores,
        "one": scores[:, :1],
        "box": np.array([[1, 2], [3, 4]]),
    }
    results = Predictions(values, ["cat", "@dog"])
    assert list(results.to_pandas()) == ["id", "p", "p_cat", "p_@dog", "one", "box_0", "box_1"]
    with open(results.to_csv(tmp_path / "p.csv"), newline="", encoding="utf-8") as file:
        assert list(csv.reader(file))[1:] == [
            ["'=1+1", "'@dog", "0.25", "0.75", "0.25", "1", "2"],
            ['a,"b"\né', "cat", "0.9", "-0.1", "0.9", "3", "4"],
        ]
    with pytest.raises(fe.DataError, match="'mask' holds an array"):
        Predictions({"mask": np.zeros((2, 3, 3))}).to_csv(tmp_path / "p.csv")
    assert len(pd.read_csv(tmp_path / "p.csv")) == 2
