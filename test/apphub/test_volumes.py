"""The example on volumes, from its files to a signature."""

import ast
import hashlib
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from isolation import offline  # noqa: F401
from scans import CT_SERIES, by_itk, save


def script(name):
    return str(Path(__file__).parents[2] / f"apphub/{name}.py")


def test_it_defines_no_part_of_its_own():
    text = Path(script("volumes")).read_text()
    assert not any(isinstance(node, ast.ClassDef) for node in ast.walk(ast.parse(text)))
    assert "LambdaOp" not in text and "collate_fn" not in text


def test_each_patient_is_tested_in_one_fold_and_is_then_in_no_other_part(tmp_path):
    example, tested = runpy.run_path(script("volumes")), []
    table = example["write_sample"](tmp_path, 10)
    for fold in range(5):
        data = example["get_estimator"](csv=str(table), fold=fold, save_dir=str(tmp_path)).pipeline.runtime
        train, held_out, test = (
            set(data.sources(mode, 1)[""].dataset["patient"]) for mode in ("train", "eval", "test")
        )
        assert len(train | held_out | test) == len(train) + len(held_out) + len(test) == 10
        tested += test
    assert sorted(tested) == [f"P{number}" for number in range(10)]


RUN = """
import sys, fe
script, table = sys.argv[1:]
flags = "--steps 80 --spacing 3.5 --patch 12 --min_dice 0.2 --max_hd95 99 --save_dir . --key key.pem".split()
assert fe.cli.main(["run", script, "--csv", table, *flags]) == 0
sys.exit(fe.cli.main(["verify", "fold0", "--key", "key.pub", "--bundle", "fold0/model.fe"]))
"""


def test_it_learns_and_its_signed_report_verifies_and_names_no_patient(tmp_path, offline):  # noqa: F811
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    (tmp_path / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    (tmp_path / "key.pub").write_bytes(
        key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    table = runpy.run_path(script("volumes"))["write_sample"](tmp_path / "scans", 5)
    shutil.copytree(CT_SERIES, tmp_path / "scans/series")
    values, affine = by_itk(CT_SERIES)
    save(tmp_path / "scans/empty.nii", np.zeros(values.shape, np.uint8), affine)
    table.write_text(table.read_text() + "series,empty.nii,P1\n")
    done = offline("-c", RUN, script("volumes"), table, cwd=tmp_path)
    assert "signature: made with" in done.stdout
    scores = pd.read_csv(tmp_path / "fold0/scores.csv").dropna(subset="instance_id")
    assert list(scores["instance_id"]) == ["scan2.nii.gz", "scan3.nii.gz", "series"]
    assert (scores["Dice_bright"][:2] > 0.5).all() and scores["HD95_dark"][:2].notna().all()
    shown = "".join([done.stdout, done.stderr, *(path.read_text("latin-1") for path in tmp_path.glob("fold0/*.*"))])
    tags = pydicom.dcmread(first := min(CT_SERIES.iterdir()))
    assert hashlib.sha256(first.read_bytes()).hexdigest() in shown
    assert not [tag for tag in (tags.PatientName, tags.PatientID, tags.SeriesInstanceUID) if str(tag) in shown]
