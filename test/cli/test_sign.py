import json

import pytest
from isolation import offline  # noqa: F401

SCRIPT = "import pathlib, sys, chained\n\nchained.main_of(pathlib.Path(sys.argv[1]))\n"


@pytest.fixture(scope="module")
def found(tmp_path_factory, offline):  # noqa: F811
    root = tmp_path_factory.mktemp("signing")
    (root / "project").mkdir()
    (root / "project/train.py").write_text(SCRIPT)
    offline(root / "project/train.py", root, timeout=300)
    return json.loads((root / "outcomes.json").read_text())


@pytest.mark.parametrize(
    "case", ["signed", "its own key", "moved", "shipped", "in a bucket", "set aside", "before a later test"]
)
def test_a_signed_report_verifies_wherever_it_lies(found, case):
    code, text = found[case]
    assert (code, "signature: made with" in text) == (0, True), text


def test_a_report_is_signed_in_a_bucket(found):
    assert [code for code, _ in found["signed in a bucket"]] == [0, 0]


def test_the_librarys_own_verifier_takes_the_folder_and_notices_another_bundle(found):
    assert found["library"] == [True, False]


def test_no_change_to_the_chain_passes_even_with_new_hashes(found):
    names = {case.partition(" ")[0] for case in found["tampered"]}
    assert {"train.py", "0.npy", "5.npy", "net_epoch_1.pt", "test_report.pdf", "model.fe", "bom.cdx.json"} <= names
    assert [case for case, code in found["tampered"].items() if code != 1] == []


def test_no_changed_byte_of_the_signature_passes(found):
    assert found["signature"] == []


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("unsigned", "was not signed"),
        ("new run", "was not signed"),
        ("after a later test", "has added to it since"),
        ("replaced elsewhere", "outside.fe: set aside for another"),
        ("another key", "made with another key"),
        ("no password", "password is missing"),
        ("public as private", "elliptic-curve key"),
        ("signing with junk as old.onnx", "out of its folder: old.onnx"),
        ("signing with junk as model.fe", "does not verify"),
    ],
)
def test_refusals_name_their_cause(found, case, message):
    code, text = found[case]
    assert (code, message in text, "Traceback" in text) == (1, True, False), text
