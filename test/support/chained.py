"""A run with every kind of file in its chain, and the checks of its signature, which run without a network."""

import contextlib
import hashlib
import io
import json
import shutil
from pathlib import Path

import numpy as np

from fe.cli import main


def fe_says(*words):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.redirect_stderr(text):
        return main(list(map(str, words))), text.getvalue()


def study(folder, framework="torch", out=None):
    """An Estimator whose samples are files in `folder`."""
    import tiny

    import fe
    from fe.op.numpyop import LambdaOp
    from fe.trace.io import ModelCard, ModelSaver, TestCase, TestReport, Traceability

    rng, out = np.random.default_rng(0), out or folder / "out"
    paths = [str(folder / f"{number}.npy") for number in range(6)]
    for path in paths:
        np.save(path, rng.normal(size=3).astype("f4"))
    train, test = ({"path": some, "y": np.ones((len(some), 3), "f4")} for some in (paths[:4], paths[4:]))
    load = LambdaOp(np.load, "path", "x", mode="!infer")
    pipeline = fe.Pipeline(train, test_data=test, batch_size=2, ops=[load], num_process=0)
    model = tiny.mlp(framework, name="net", norm=True)
    report = TestReport(TestCase("The loss is small", lambda mse: mse < 100), out, resamples=0)
    traces = [ModelSaver(model, out), report, Traceability(out, card=ModelCard("A test", "Tiny"))]
    return fe.Estimator(pipeline, fe.Network(tiny.regression(model)), 1, traces=traces)


def export(estimator, path):
    return estimator.export(path, example={"x": np.eye(3, dtype="f4")})


def run_study(folder, framework="torch", out=None):
    estimator = study(folder, framework, out)
    estimator.fit(verbose=0)
    estimator.test(verbose=0)
    export(estimator, f"{out or folder / 'out'}/model.fe")
    return estimator


def rewrite_hashes(out, before, after):
    """Cover up that a file's content has changed, as anybody can who may write to the report."""
    changes = [(before, after)]
    for name in ("record.json", "bom.cdx.json", "report.html", "SHA256SUMS"):
        content = was = (out / name).read_bytes()
        for pair in changes:
            content = content.replace(*(hashlib.sha256(one).hexdigest().encode() for one in pair))
        (out / name).write_bytes(content)
        changes.append((was, content))


def make_keys(folder, name, password=None):
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    locked = form.BestAvailableEncryption(password) if password else form.NoEncryption()
    private, public = folder / f"{name}.key", folder / f"{name}.pub"
    private.write_bytes(key.private_bytes(form.Encoding.PEM, form.PrivateFormat.PKCS8, locked))
    public.write_bytes(key.public_key().public_bytes(form.Encoding.PEM, form.PublicFormat.SubjectPublicKeyInfo))
    return private, public


def flipped(content, place, bits=1):
    return content[:place] + bytes([content[place] ^ bits]) + content[place + 1 :]


@contextlib.contextmanager
def put_back(project):
    files = {path: path.read_bytes() for path in project.rglob("*") if path.is_file()}
    yield
    for path in [path for path in project.rglob("*") if path.is_file() and path not in files]:
        path.unlink()
    for path, content in files.items():
        path.write_bytes(content)


def outcomes(project, keys):
    """What signing and verifying the study in `project` come to, by case."""
    import fsspec
    import model_signing

    out, found, rng = project / "out", {}, np.random.default_rng(0)
    (private, public), (locked, other) = make_keys(keys, "ours"), make_keys(keys, "other", b"made up")

    def verify(folder=out, *more):
        return fe_says("verify", folder, "--key", public, *more)

    def library_accepts():
        try:
            model_signing.verifying.Config().use_elliptic_key_verifier(public_key=public).verify(out, out / "model.sig")
        except ValueError:
            return False
        return True

    (out / "notes.txt").write_text("No part of the chain.")
    found["unsigned"] = verify()
    found["no password"] = fe_says("sign", out, "--key", locked)
    found["public as private"] = fe_says("sign", out, "--key", public)
    (keys / "password").write_text("made up\n")
    fe_says("sign", out, "--key", locked, "--password-file", keys / "password")
    found["its own key"], found["another key"] = fe_says("verify", out, "--key", other), verify()
    for name in ("old.onnx", "model.fe"):
        with put_back(project):
            (out / name).write_bytes(b"junk")
            found[f"signing with junk as {name}"] = fe_says("sign", out, "--key", private)
    fe_says("sign", out, "--key", private)
    found["signed"], found["library"] = verify(out, "--bundle", out / "model.fe"), [library_accepts()]
    with put_back(project):
        (out / "model.fe").write_bytes(b"junk")
        found["library"].append(library_accepts())

    tampered = found["tampered"] = {}
    for path in sorted(path for path in project.rglob("*") if path.is_file() and path.name != "notes.txt"):
        content = path.read_bytes()
        for how in ("changed", "covered up", "removed", "hidden"):
            with put_back(project):
                if how == "hidden":  # The real file goes where one that was set aside would be.
                    (path.parent / "previous/1").mkdir(parents=True, exist_ok=True)
                    shutil.copy(path, path.parent / "previous/1")
                path.write_bytes(changed := flipped(content, int(rng.integers(len(content)))))
                if how == "covered up":
                    rewrite_hashes(out, content, changed)
                if how == "removed":
                    path.unlink()
                tampered[f"{path.name} {how}"] = verify()[0]
    for name in ("better.fe", "model.onnx", "net_epoch_2.pt", "test_report.txt"):
        with put_back(project):
            (out / name).write_bytes(b"junk")
            tampered[f"{name} added"] = verify()[0]
    found["signature"] = _signature_changes(out, public)

    moved = Path(shutil.copytree(project, keys / "moved")) / "out"
    found["moved"] = verify(moved)
    shutil.move(moved / "model.fe", keys / "shipped.fe")
    found["shipped"] = verify(moved, "--bundle", keys / "shipped.fe")
    fsspec.filesystem("memory").put(str(out), "/signed/out", recursive=True)
    found["in a bucket"] = verify("memory://signed/out")
    found["signed in a bucket"] = (
        fe_says("sign", "memory://signed/out", "--key", private),
        verify("memory://signed/out"),
    )
    estimator = run_study(project)
    found["set aside"], found["new run"] = verify(_only_signed(out)), verify()
    shutil.move(_only_signed(out) / "model.sig", keys)
    export(estimator, outside := project / "outside.fe")
    fe_says("sign", out, "--key", private)
    with put_back(project):
        (project / "previous/2").mkdir(parents=True)
        shutil.move(outside, project / "previous/2")
        outside.write_bytes(b"junk")
        found["replaced elsewhere"] = verify()
    estimator.test(verbose=0)
    found["before a later test"], found["after a later test"] = verify(_only_signed(out)), verify()
    return found


def _only_signed(out):
    (path,) = out.glob("previous/*/model.sig")
    return path.parent


def _signature_changes(out, public):
    """The places in the signature's file where a changed byte passes. Within the long payload, a few are tried."""
    from fe._report.signing import check_signature

    record, content, passed = json.loads((out / "record.json").read_bytes()), (out / "model.sig").read_bytes(), []
    payload = json.loads(content)["dsseEnvelope"]["payload"].encode()
    start = content.index(payload)
    for place in range(len(content)):
        if not start < place < start + len(payload) - 4 or place % 100 == 0:
            (out / "model.sig").write_bytes(flipped(content, place))
            if not check_signature(record, out, public, {}):
                passed.append(content[max(place - 20, 0) : place + 1].decode())
    (out / "model.sig").write_bytes(content)
    return passed


def main_of(root):
    """What a script in `root / "project"` calls, so that it is the code in the chain."""
    run_study(root / "project")
    (root / "outcomes.json").write_text(json.dumps(outcomes(root / "project", root)))
