import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from reported import record, rows, run

from fe._report.data import scan_data
from fe._report.hashes import FileHashes
from fe._report.leakage import find_leakage
from fe.dataset import BatchDataset, CSVDataset, GeneratorDataset, LabeledDirDataset, NumpyDataset
from fe.op.numpyop import LambdaOp
from fe.op.numpyop.univariate import ReadImage
from fe.trace.io import Traceability


class OneByOne:
    def __init__(self, columns, broken=()):
        self.columns, self.broken = columns, broken

    def __len__(self):
        return len(self.columns["x"])

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("unreadable")
        return {key: values[index] for key, values in self.columns.items()}


def scan(*data, groups=(), limit=None, pipeline_ops=(), **options):
    estimator = run([], *data, **options)
    estimator.pipeline.ops = list(pipeline_ops)
    scans = scan_data(estimator.system, groups, limit, FileHashes())
    return [one.entry for one in scans], find_leakage(scans)


def test_a_planted_duplicate_and_a_shared_patient_are_warned_of_and_reported(tmp_path):
    train, test = rows(patient=[f"p{n}" for n in range(16)]), rows(4, 1, patient=["q", "p7", "p7", "r"])
    test["x"][3] = train["x"][5]  # With another label and patient.
    with pytest.warns(UserWarning, match=r"(?s)test\[3\] = train\[5\].*share 1 value of 'patient', in 2 samples.*p7"):
        run([Traceability(tmp_path, group="patient")], train, None, test).fit(verbose=0)
    assert [one["kind"] for one in record(tmp_path)["leakage"]["findings"]] == ["identical", "group"]
    assert "test[3] = train[5]" in (tmp_path / "report.html").read_text()
    assert "p8" not in (tmp_path / "report.html").read_text().split('id="section-4"')[0]


@given(*[st.lists(st.integers(0, 40), min_size=1, max_size=50)] * 2)
def test_exactly_the_shared_inputs_are_found(first, second):
    train, test = ({"x": np.array(one, "f4")[:, None], "y": np.arange(len(one))} for one in (first, second))
    findings = scan(train, None, OneByOne(test))[1]["findings"]
    assert sum(one["samples"] for one in findings) == sum(value in first for value in second)


def test_the_fingerprint_depends_on_content_and_order_alone():
    def fingerprint(data):
        return scan(data)[0][0]["fingerprint"]

    same = rows(50, name=[f"n{n}" for n in range(50)], label=list(range(50)))
    changed = {**same, "y": same["y"].copy()}
    changed["y"].view(np.uint8)[49, 0] ^= 1
    assert fingerprint(same) == fingerprint(OneByOne(same))
    assert len({fingerprint(one) for one in (same, changed, {key: same[key][::-1] for key in same})}) == 3


def test_splits_classes_and_the_groups_of_a_split():
    train = NumpyDataset(rows(20, site=[n // 4 for n in range(20)], label=[0, 0, 0, 1] * 5))
    held_out = train.split(0.2, seed=1, group="site")
    other = rows(2, 1, site=[str(train[0]["site"]), None])
    entries, leakage = scan(train, held_out, other)
    assert entries[0]["keys"]["label"]["classes"] == {"0": 12, "1": 4}
    assert entries[1]["splits"] == ["part 1 of split(0.2, seed=1, group='site'): 4 of 20"]
    assert [(one["between"], one["samples"]) for one in leakage["findings"]] == [(["train", "test"], 1)]


def test_each_side_of_a_validation_split_is_its_own_data():
    entries, leakage = scan(rows(20), validation_split=0.25)
    assert [entry["size"] for entry in entries] == [15, 5]
    assert (leakage["findings"], leakage["compared"]) == ([], [["train", "eval"]])
    assert scan(rows(20, group=[1] * 20), validation_split=0.25)[1]["findings"][0]["kind"] == "group"


def test_a_file_counts_by_its_content(tmp_path):
    for name, shade in [("train/cat/1.png", 1), ("train/dog/2.png", 2), ("more/copy.png", 2), ("more/new.png", 3)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), shade).save(tmp_path / name)
    (tmp_path / "test.csv").write_text("path,y\nnew.png,0\ncopy.png,0\ngone.png,1\n")
    ops = [ReadImage("path", "image", parent_path=tmp_path / "more"), LambdaOp(np.ravel, "image", "x")]
    data = LabeledDirDataset(tmp_path / "train", "path"), None, CSVDataset(tmp_path / "test.csv")
    entries, leakage = scan(*data, pipeline_ops=ops)
    assert set(entries[1]["files"]) == {str(tmp_path / name) for name in ("test.csv", "more/new.png", "more/copy.png")}
    (finding,) = leakage["findings"]
    assert finding["examples"] == [f"test[1] ({tmp_path}/test.csv, line 3) = train[1] ({tmp_path}/train/dog/2.png)"]


def test_what_was_not_read_is_not_called_clean():
    stream = GeneratorDataset(({"x": n} for n in range(9)), 4)
    entries, leakage = scan(OneByOne(rows(), broken={3}), stream, rows(8, 1))
    assert ("15 of 16" in entries[0]["note"], entries[1]["fingerprint"], stream[0]) == (True, None, {"x": 0})
    assert (leakage["compared"], len(leakage["unchecked"])) == ([], 3)
    entries, leakage = scan(rows(), rows(4, 1), limit=5)
    assert (entries[0]["read"], leakage["unchecked"]) == (5, [["train", "eval"]])


def test_the_parts_of_a_batch_dataset_are_read_each():
    entries, leakage = scan(BatchDataset([rows(4, 1), rows(6, 2)], 2), rows(6, 2))
    assert [(entry["label"], entry["size"]) for entry in entries] == [("train #1", 4), ("train #2", 6), ("eval", 6)]
    assert [one["between"] for one in leakage["findings"]] == [["train #2", "eval"]]


@pytest.mark.filterwarnings("ignore:Skipping a sample")
def test_skipped_samples_are_listed(tmp_path):
    run([Traceability(tmp_path)], OneByOne(rows(), broken={3}), on_error="skip").fit(verbose=0)
    assert [(one["index"], one["mode"]) for one in record(tmp_path)["skipped"]] == [(3, "train")]
    assert "unreadable" in (tmp_path / "report.html").read_text()


def test_a_missing_file_of_the_test_data_is_named_before_training(tmp_path):
    for number in range(6):
        Image.new("L", (3, 1), number).save(tmp_path / f"{number}.png")
    (tmp_path / "train.csv").write_text("file\n0.png\n1.png\n2.png\n3.png\n")
    (tmp_path / "test.csv").write_text("file\n4.png\n5.png\n4.png\n5.png\ngone.png\n")
    train, test = CSVDataset(tmp_path / "train.csv"), CSVDataset(tmp_path / "test.csv")
    estimator = run([Traceability(tmp_path / "out")], train, None, test)
    estimator.pipeline.ops = [ReadImage("file", "x", parent_path=tmp_path, color_flag="gray")]
    estimator.pipeline.ops.append(LambdaOp(lambda x: (x.ravel().astype("f4"),) * 2, "x", ("x", "y")))
    with pytest.warns(UserWarning, match=r"test data names 1 file .*'gone.png' in .*test.csv, line 6"):
        estimator.fit(verbose=0)
    assert [bool(entry["note"]) for entry in record(tmp_path / "out")["data"]] == [False, True]
    assert "gone.png" in (tmp_path / "out/report.html").read_text()
