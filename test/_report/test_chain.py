import contextlib
import hashlib
import itertools
import json
import os
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from chained import export, fe_says, put_back, rewrite_hashes, run_study, study
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from reported import record

import fe
from fe._core.previous import Previous
from fe._report import record as records
from fe._report.shipped import read_shipped


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    run_study(folder)
    return folder


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved") / "out"


@pytest.mark.parametrize(
    "name", ["model.fe", "test_report.json", "test_report.html", "test_report.pdf", "bom.cdx.json"]
)
def test_junk_and_loss_are_named(out, name):
    assert fe_says("verify", out)[0] == 0
    for damage in (lambda path: path.write_bytes(b"junk"), lambda path: path.unlink()):
        damage(out / name)
        code, text = fe_says("verify", out)
        assert (code, f"{out / name}: " in text) == (1, True)


def test_a_shipped_file_must_be_an_export_of_the_report(out, tmp_path):
    shipped = shutil.move(out / "model.fe", tmp_path / "shipped.fe")
    code, text = fe_says("verify", out, "--bundle", shipped)
    assert (code, "shipped.fe: it holds the tested weights" in text) == (0, True)
    with zipfile.ZipFile(shipped, "a") as bundle:
        bundle.writestr("more", "")
    assert "not an export of this report" in fe_says("verify", out, "--bundle", shipped)[1]
    assert "gone.fe: missing" in fe_says("verify", out, "--bundle", tmp_path / "gone.fe")[1]


def test_the_real_weights_count_and_not_the_hash_that_a_bundle_states(out):
    before = (out / "model.fe").read_bytes()
    with zipfile.ZipFile(out / "model.fe") as bundle:
        members = {name: bundle.read(name) for name in bundle.namelist()}
    weights = safetensors.numpy.load(members[name := "models/0/weights.safetensors"])
    members[name] = safetensors.numpy.save({**weights, "model.0.bias": weights["model.0.bias"] + 1})
    with zipfile.ZipFile(out / "model.fe", "w") as bundle:
        for name, content in members.items():
            bundle.writestr(name, content)
    rewrite_hashes(out, before, (out / "model.fe").read_bytes())
    code, text = fe_says("verify", out)
    assert (code, "export: 1 of 1" in text, "1 of its tensors are others" in text) == (1, True, True)


def test_only_an_export_of_tested_weights_verifies(tmp_path, framework):
    estimator, out = study(tmp_path, framework), tmp_path / "out"
    estimator.fit(verbose=0)
    path = export(estimator, tmp_path / "model.fe")
    assert (fe_says("verify", out)[0], fe_says("verify", out, "--bundle", path)[0]) == (0, 1)
    estimator.test(verbose=0)
    assert fe_says("verify", out, "--bundle", path)[0] == 0
    assert (len(read_shipped(path).tensors), record(out)["exports"][0]["derived"]) == (8, [])

    estimator.network.transform({"x": np.eye(3, dtype="f4"), "y": np.ones((3, 3), "f4")}, "train")
    export(estimator, path)
    code, text = fe_says("verify", out)
    assert (code, "export: 2 of 2" in text, "not the tested ones" in text) == (1, True, True)
    assert "not the tested ones" in (out / "report.html").read_text()
    estimator.test(verbose=0)
    estimator.test(verbose=0)
    code, text = fe_says("verify", out)
    assert (code, "test report: 9 of 9" in text) == (0, True), text


def test_a_report_in_a_bucket_verifies_also_when_it_is_set_aside(tmp_path):
    out = f"memory://{tmp_path.name}/out"
    run_study(tmp_path, out=out)
    run_study(tmp_path, out=out)
    for folder in (out, f"{out}/previous/1"):
        code, text = fe_says("verify", folder)
        assert (code, "export: 1 of 1" in text, "test report: 3 of 3" in text) == (0, True, True), text


def test_the_bom_fits_its_schema_and_names_the_chain(finished):
    text, found = (finished / "out/bom.cdx.json").read_text(), record(finished / "out")
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    bom = json.loads(text)
    parts = {one["bom-ref"]: one for one in bom["components"]}
    assert len(parts) == len(bom["components"])
    assert {ref for one in bom["dependencies"] for ref in one["dependsOn"]} == parts.keys()
    for kind, name in [("export", "model.fe"), ("test report", "test_report.json"), ("weights", "net_epoch_1.pt")]:
        path = finished / "out" / name
        assert parts[f"{kind}:{path}"]["hashes"][0]["content"] == hashlib.sha256(path.read_bytes()).hexdigest()
    card = parts[f"model:{found['models'][0]['final_weights']}"]["modelCard"]
    scores = {one["type"]: float(one["value"]) for one in card["quantitativeAnalysis"]["performanceMetrics"]}
    assert (scores["mse"], card["considerations"]["useCases"]) == (
        found["evaluations"][0]["metrics"]["mse"],
        ["A test"],
    )


@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "kill"])
@pytest.mark.parametrize("action", ["write", "set aside"])
def test_a_report_is_whole_wherever_its_writing_ends(out, monkeypatch, killed, action):
    """After a kill, no later change to a file succeeds, not even one that cleans up."""
    names = [name for name in records.FILES if name not in (records.SUMS, records.SIGNATURE)]
    old = {name: (out / name).read_bytes() for name in names}
    new = {name: content + b"\n" for name, content in old.items()}
    for last in itertools.count():
        calls = itertools.count()

        def failing(function, calls=calls, last=last):
            def call(*args, **kwargs):
                if (number := next(calls)) == last or (killed and number > last):
                    raise OSError(28, "No space left on device")
                return function(*args, **kwargs)

            return call

        with put_back(out):
            with monkeypatch.context() as patch:
                for name in ("replace", "unlink", "fsync"):
                    patch.setattr(f"os.{name}", failing(getattr(os, name)))
                with contextlib.suppress(OSError):
                    records.write_files(out, new) if action == "write" else records.set_aside(out, Previous())
            records.finish_writing(out)
            whole = [folder for folder in (out, *out.glob("previous/*")) if not records.check_files(folder)]
            assert {name: (whole[0] / name).read_bytes() for name in names} in (old, new)
        if next(calls) <= last:
            break
    assert last > 10


@pytest.mark.parametrize("manifest", [None, "{}", '{"format": "fe.bundle", "format_version": 2}'])
def test_load_does_not_unpack_a_zip_that_is_no_bundle(tmp_path, manifest):
    with zipfile.ZipFile(tmp_path / "other.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("big", bytes(2**24))
        archive.writestr("bundle.json" if manifest else "other.json", manifest or "")
    load = fe.load
    tracemalloc.start()
    try:
        with pytest.raises(fe.DataError, match="bundle"):
            load(tmp_path / "other.zip")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
