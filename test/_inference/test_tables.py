import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import served
from numpy.testing import assert_allclose
from served import X, by_hand, untrained

import fe
from fe.dataset import CombinedDataset, CSVDataset, NumpyDataset
from fe.dataset._reading import check_column_order
from fe.op import tensorop
from fe.op.numpyop import LambdaOp
from fe.op.numpyop.univariate import Onehot

TABLE = pd.DataFrame(X, columns=["age", "weight", "income"])
SHUFFLED = TABLE[["income", "age", "weight"]]


def close(found, expected):
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture
def write(tmp_path):
    def write(text, name="new.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def both(estimator, folder, **options):
    return estimator, fe.load(estimator.export(folder / "model.fe", **options), trust_code=True)


def test_columns_are_matched_by_name_in_every_form(framework, tmp_path):
    wide = SHUFFLED.assign(note="text", y=1)
    wide.to_csv(tmp_path / "new.csv", index=False)
    wide.to_parquet(tmp_path / "new.parquet")
    forms = [wide, pa.Table.from_pandas(wide), tmp_path / "new.csv", tmp_path / "new.parquet", {"x": SHUFFLED}]
    forms += [wide.to_dict("list"), wide.to_dict("records"), NumpyDataset(wide), NumpyDataset({"x": SHUFFLED})]
    forms += [CSVDataset(tmp_path / "new.csv"), X, pd.DataFrame(X)]
    halves = [NumpyDataset({"x": TABLE}) for _ in range(2)]
    halves[0].split(2, seed=0)
    for predictor in both(untrained(framework, data=CombinedDataset(halves)), tmp_path):
        for data in [*forms, iter(wide.to_dict("records"))]:
            close(predictor.predict(data)["y_pred"], by_hand(X))
        for data in (SHUFFLED.rename(columns={"age": "Age"}), {"x": SHUFFLED.rename(columns={"age": "Age"})}):
            with pytest.raises(fe.DataError, match=r"lacks \['age'\]. Did you mean 'Age'"):
                predictor.predict(data)


@pytest.mark.parametrize("example", [TABLE, {"x": TABLE}])
def test_an_example_gives_the_names_that_training_lacks(tmp_path, example):
    close(both(untrained(), tmp_path, example=example)[1].predict(SHUFFLED)["y_pred"], by_hand(X))


def test_data_sets_must_agree_on_the_order_of_columns():
    with pytest.raises(fe.DataError, match="one order"):
        check_column_order([NumpyDataset({"x": TABLE}), NumpyDataset({"x": SHUFFLED})])


def test_types_and_fills_are_those_of_training_whatever_the_other_rows_hold(write, tmp_path):
    train = write("code;size;price\nA7;1,5;$1\n12;;$2\n;-9;$3\n", "train.csv")
    data = CSVDataset(train, fill_na={"code": "?", "size": 3}, na_values=[-9], converters={"price": served.cents})
    ops = [LambdaOp(served.code_of, "code", "code"), LambdaOp(served.row_of, ["code", "size", "price"], "x")]
    rows = {"$0.01;12;1.234": [2, 1234, 1], "$0;007;1,234": [3, 1.234, 0], "$0;;": [4, 3, 0], "$0;A7;-9": [1, 3, 0]}
    rows["$0;12;007"] = [2, 7, 0]
    for predictor in both(untrained(ops=ops, data=data), tmp_path):
        for chosen in [list(rows), *([row] for row in rows)]:
            found = predictor.predict(write("\n".join(["price;code;size", *chosen])))
            close(found["y_pred"], by_hand(np.array([rows[row] for row in chosen])))
        frame = pd.DataFrame({"code": [12, None], "size": [None, 2], "price": 0})
        close(predictor.predict(frame)["y_pred"], by_hand(np.array([[2, 3, 0], [4, 2, 0]])))
        with pytest.raises(fe.DataError, match="line 3: '1.5' in column 'size'"):
            predictor.predict(write("price;code;size\n$0;12;2\n$0;12;1.5\n"))
        with pytest.raises(fe.DataError, match="'size' held numbers"):
            predictor.predict(frame.assign(size="big"))


def test_a_blank_does_not_turn_the_other_rows_into_floats(write):
    spelt = [LambdaOp(lambda code: np.float32([served.code_of(str(code))] * 3), "code", "x")]
    estimator = untrained(ops=spelt, data=CSVDataset(write("code,y\n12,1\n5,2\n", "train.csv")))
    for data in (write("code,y\n12,1\n,1\n"), pd.DataFrame({"code": [12, None]})):
        close(estimator.predict(data)["y_pred"][0], by_hand(np.full(3, 2)))


def test_a_number_does_not_stand_for_text_with_leading_zeros():
    estimator = untrained(ops=[LambdaOp(served.code_of, "code", "x")], data={"code": ["007", "12"]})
    with pytest.raises(fe.DataError, match="was text in training"):
        estimator.predict(pd.DataFrame({"code": [7]}))


@pytest.mark.parametrize(
    "ids", [["1.10", "1.1"], ["12E3", "45E1"], [str(2**53 + 1), "", "103"], ["NA", "true"], ["1,000", "+5"], ["1", "2"]]
)
def test_kept_ids_come_out_as_they_were_written(write, tmp_path, ids):
    path = write("id,a,b,c\n" + "".join(f'"{name}",1,2,3\n' for name in ids))
    with open(untrained().predict(path, keep="id", batch_size=1).to_csv(tmp_path / "out.csv"), newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ids


def test_long_ids_beside_a_blank_stay_whole_and_kept_inputs_are_not_filled(write, tmp_path):
    frame = TABLE[:2].assign(id=pd.array([2**53 + 1, None], "Int64"))
    frame.to_parquet(tmp_path / "new.parquet")
    for data in (frame, pa.Table.from_pandas(frame), tmp_path / "new.parquet"):
        assert untrained().predict(data, keep="id")["id"].tolist() == [2**53 + 1, None]
    path = write("x,y\n1.50,1\n,2\n")
    estimator = untrained(data=CSVDataset(path, fill_na=3), network=lambda _: [tensorop.LambdaOp(abs, "x", "out")])
    results = estimator.predict(path, keep="x")
    assert (results["x"].tolist(), results["out"].tolist()) == (["1.50", ""], [1.5, 3])


def test_a_label_that_no_prediction_needs_may_hold_anything(write):
    data = CSVDataset(write("a,b,c,y\n1,2,3,cat\n4,5,6,dog\n", "train.csv"))
    data.number_classes("y")
    estimator = untrained(ops=[LambdaOp(served.row_of, list("abc"), "x"), Onehot("y", "y", 2)], data=data)
    for new in (write("y,c,b,a\n?,3,2,1\n"), pd.DataFrame({"y": ["cat"], "a": 1, "b": 2, "c": 3})):
        close(estimator.predict(new)["y_pred"], by_hand(np.array([[1, 2, 3]])))


def test_dates_and_truth_values_are_read_as_in_training(write):
    options = {"parse_dates": ["day"], "true_values": ["yes"], "false_values": ["no"], "dtype": {"size": "float32"}}
    data = CSVDataset(
        write("day,smokes,size\n25/03/2020,yes,1\n26/03/2020,no,2\n", "train.csv"), dayfirst=True, **options
    )
    parts = LambdaOp(lambda day, smokes, size: served.row_of(pd.Timestamp(day).month, smokes, size), list(data[0]), "x")
    found = untrained(ops=[parts], data=data).predict(write("day,smokes,size\n01/02/2020,no,3\n"))
    close(found["y_pred"], by_hand(np.array([[2, 0, 3]])))
