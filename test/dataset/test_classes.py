import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import LabelEncoder

import fe
from fe.dataset import CSVDataset, NumpyDataset
from fe.op.tensorop.loss import CrossEntropy, MeanSquaredError


@given(st.lists(st.sampled_from(["cat", "dog", "émeu"]), min_size=1) | st.lists(st.integers(-3, 12), min_size=1))
def test_labels_are_those_of_scikit_learn(names):
    data, encoder = NumpyDataset({"y": names}), LabelEncoder().fit(names)
    assert list(data.number_classes("y")) == encoder.classes_.tolist()
    assert list(data["y"]) == encoder.transform(names).tolist()


def test_splits_keep_the_names_and_other_data_sets_must_agree():
    train = NumpyDataset({"y": ["dog", " cat", "dog ", "cat"]})
    mapping = train.number_classes("y")
    assert train.split([0]).summary().class_names == mapping == {"cat": 0, "dog": 1}
    alone, told = NumpyDataset({"y": ["dog"]}), NumpyDataset({"y": ["dog"]})
    alone.number_classes("y"), told.number_classes("y", mapping)
    assert fe.Pipeline(train, told, batch_size=1).get_results("eval")["y"] == [1]
    with pytest.raises(fe.DataError, match="'dog' is 1 in the first and 0.*number_classes"):
        fe.Pipeline(train, alone, batch_size=1)
    with pytest.raises(ValueError, match="already numbered"):
        train.number_classes("y")


@pytest.mark.parametrize(
    ("rows", "mapping", "message"),
    [
        ("a,cat\nb,\n", None, "no value in .*line 3"),
        ("a,1\nb,\n", None, "no value in .*line 3"),
        ("a,cat\nb,dgo\n", {"cat": 0, "dog": 1}, "no label for 'dgo'.*line 3"),
    ],
)
def test_a_missing_or_unknown_class_is_refused_by_its_line(tmp_path, rows, mapping, message):
    (tmp_path / "labels.csv").write_text(f"file,y\n{rows}")
    data = CSVDataset(tmp_path / "labels.csv")
    before = data[0]["y"]
    with pytest.raises(fe.DataError, match=message):
        data.number_classes("y", mapping)
    assert data[0]["y"] == before


def test_names_that_differ_only_in_case_are_pointed_out():
    with pytest.warns(UserWarning, match="'Cat' and 'cat'"):
        NumpyDataset({"y": ["cat", "Cat"]}).number_classes("y")


@pytest.mark.parametrize("loss", [CrossEntropy, MeanSquaredError])
def test_a_loss_that_gets_names_says_how_to_number_them(framework, loss):
    data = [fe.backend.to_tensor(np.full((2, 2), 0.5, "float32"), framework), np.array(["cat", "dog"])]
    with pytest.raises(fe.DataError, match=r"'y' is text, such as 'cat'.*number_classes\('y'\)"):
        loss(("y_pred", "y"), "loss").forward(data, {"warmup": True})


@pytest.mark.parametrize("patient", ["P1", "17"])
def test_a_split_by_group_refuses_samples_that_have_none(tmp_path, patient):
    (tmp_path / "labels.csv").write_text(f"file,patient\na,{patient}\nb,\nc,{patient}0\nd,\n")
    with pytest.raises(fe.DataError, match="'patient' has no value in 2 of 4 samples, such as .*line 3"):
        CSVDataset(tmp_path / "labels.csv").split(0.25, group="patient", seed=0)
