"""The folders and CSV files of test/cases/datasets.json, as users really bring them."""

import hashlib
import json
import os
from pathlib import Path

import pytest

import fe
from fe.dataset import CSVDataset, LabeledDirDataset

CASES = Path(__file__).parents[1] / "cases"
MANIFEST = json.loads((CASES / "datasets.json").read_text())

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def cases(reader):
    return pytest.mark.parametrize(
        "case", [c for c in MANIFEST["cases"] if c["reader"] == reader], ids=lambda c: c["id"]
    )


def create(folder, names):
    for name in names:
        (folder / os.path.dirname(name)).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            (folder / name).write_bytes(b"x")


def assert_refused(outcome, call):
    with pytest.raises(fe.DataError) as error:
        call()
    for words in outcome["refuse"]["message_holds"]:
        assert words in str(error.value).lower()


def test_the_checkout_kept_the_files_bytes():
    assert {name: hashlib.sha256((CASES / name).read_bytes()).hexdigest() for name in MANIFEST["sha256"]} == MANIFEST[
        "sha256"
    ]


@cases("CSVDataset")
def test_csv(case):
    if "refuse" in case:
        assert_refused(case, lambda: CSVDataset(CASES / case["file"], **case["args"]))
        return
    rows = list(CSVDataset(CASES / case["file"], **case["args"]))
    assert list(rows[0]) == case["expect"]["columns"]
    assert repr(rows) == repr(case["expect"]["rows"])  # Types count.


@cases("LabeledDirDataset")
def test_folder(case, tmp_path):
    create(tmp_path, case["create"])
    root = tmp_path / case["root"]
    dataset = LabeledDirDataset(root, **case["args"])
    assert dataset.mapping == case["expect"]["mapping"]
    found = [(Path(sample["x"]).relative_to(root).as_posix(), sample["y"]) for sample in dataset]
    assert sorted(found) == sorted(case["expect"]["samples"].items())


@cases("LabeledDirDataset+Pipeline")
def test_folders_in_a_pipeline(case, tmp_path):
    create(tmp_path, case["create"])
    data = {name: LabeledDirDataset(tmp_path / root) for name, root in case["roots"].items()}
    assert_refused(case["any_of"][1], lambda: fe.Pipeline(**data, batch_size=2).get_results(mode="eval"))
