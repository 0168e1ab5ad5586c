"""Devices, as far as the CPU shows them. The tests that need another run in a process with a second device."""

import json
import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fe
from fe.backend._dispatch import get_framework
from fe.backend._torch import devices
from fe.op.tensorop.model import ModelOp

ROOT = Path(__file__).parents[1]


def test_the_gpu_command_passes_on_a_second_device_without_tensorflow_ray_or_typst():
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST", "FE_SKIP"))}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--device=second", "@test/on_device/chosen.txt"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert int(re.findall(r"(\d+) passed", done.stdout)[-1]) > 250
    assert "SKIPPED [1] test/on_device" not in done.stdout


def test_the_gpu_benchmarks_runners_do_the_same_work(tmp_path, monkeypatch):
    options = ["--device", "cpu", "--workloads", "mlp", "--steps", "3", "--rounds", "1", "--json", tmp_path / "a.json"]
    monkeypatch.setattr(sys, "argv", ["gpu.py", *map(str, options)])
    monkeypatch.syspath_prepend(ROOT / "benchmark")
    runpy.run_path(str(ROOT / "benchmark" / "gpu.py"), run_name="__main__")
    rows = json.loads((tmp_path / "a.json").read_text())["workloads"]["mlp"]
    assert [row["last loss"] for row in rows.values()] == pytest.approx([rows["plain"]["last loss"]] * 4, abs=1e-5)


@pytest.mark.parametrize(
    ("variables", "chosen", "expected"),
    [
        ({}, [None, 2, 0], [0, 2, 0]),
        ({"LOCAL_RANK": "5"}, [None, 0, 3, 0], [1, 1, 3, 0]),
        ({"SLURM_LOCALID": "2"}, [None, 1], [2, 1]),
    ],
)
def test_the_gpu_is_the_one_that_the_script_chose_or_else_its_launchers(variables, chosen, expected, monkeypatch):
    """None in `chosen` is before CUDA has started."""
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    gpu = devices.ChosenGPU()
    for index, wanted in zip(chosen, expected, strict=True):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda index=index: index is not None)
        monkeypatch.setattr(torch.cuda, "current_device", lambda index=index: index)
        assert gpu() == torch.device("cuda", wanted)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)  # What torch tells any new thread.
    with ThreadPoolExecutor() as pool:
        assert pool.submit(gpu).result().index == expected[-1]


@pytest.mark.parametrize(
    ("library", "device", "error", "message"),
    [
        ("torch", "cuda:99", ValueError, r"finds \d cuda device"),
        ("torch", "mps:7", ValueError, r"finds \d mps device"),
        ("torch", "tpu", ValueError, "such as 'cpu'"),
        ("torch", "meta", ValueError, "such as 'cpu'"),
        ("torch", 0, TypeError, "such as 'cpu'"),
        ("tf", "mps", ValueError, "set_visible_devices"),
        ("tf", "/GPU:1", ValueError, "set_visible_devices"),
    ],
)
def test_a_device_that_cannot_be_used_is_refused(library, device, error, message):
    with pytest.raises(error, match=message):
        fe.Network(tiny.regression(tiny.mlp(library)), device=device)


def test_naming_the_usual_device_changes_no_number(framework):
    def train(device):
        fe.enable_deterministic(0)
        model = tiny.mlp(framework, dropout=0.5)
        network = fe.Network(tiny.regression(model), device=device)
        network.transform(tiny.batches(2), "train", eager=True)
        assert network.device == fe.util.get_device(framework)
        return tiny.weights(model)

    np.testing.assert_array_equal(train(str(fe.util.get_device(framework))), train(None))


class TF32(TorchDispatchMode):
    """Spoils convolutions for as long as cuDNN may round them."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        rounds = "conv" in op.__name__ and torch.backends.cudnn.conv.fp32_precision == "tf32"
        return op(*args, **(kwargs or {})) * 1.1 if rounds else op(*args, **(kwargs or {}))


def test_a_bundle_tests_itself_without_tf32(tmp_path):
    ops, rows = [ModelOp(fe.build(lambda: torch.nn.Conv1d(1, 1, 1), None), "x", "p")], [{"x": np.ones((2, 1, 3), "f4")}]
    path = tiny.estimator(ops, rows).export(tmp_path / "model.fe", keys="p")
    expected = fe.load(path).predict(rows[0])["p"]
    with TF32():
        np.testing.assert_allclose(fe.load(path).predict(rows[0])["p"], 1.1 * expected, rtol=1e-6)


@pytest.mark.parametrize(
    "choose",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee"),
    ],
)
def test_tf32_comes_back_as_either_of_torchs_switches_had_it(choose):
    def settings():
        kinds = (torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul)
        return [kind.fp32_precision for kind in kinds]

    with devices.without_tf32():  # This undoes `choose`.
        torch.backends.cudnn.allow_tf32 = True
        choose()
        before = settings()
        with get_framework("torch").without_tf32():
            assert settings() == ["ieee"] * 3
        assert settings() == before
    assert (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (True, "highest")


def test_a_bundle_that_a_newer_keras_wrote_is_refused_with_both_versions(tmp_path, monkeypatch):
    import keras

    kind = keras.initializers.GlorotUniform
    with monkeypatch.context() as newer:
        newer.setattr(keras, "__version__", "3.99.0")
        newer.setattr(kind, "get_config", lambda self: {"seed": 1, "novelty": None})
        newer.setattr(kind, "from_config", classmethod(lambda cls, config: cls(1)))
        path = tiny.estimator([ModelOp(tiny.mlp("tf"), "x", "p")]).export(tmp_path / "model.fe", keys="p")
    with pytest.raises(fe.DataError, match=f"with keras 3.99.0, and this is keras {keras.__version__}") as caught:
        fe.load(path)
    assert "Give each class" not in str(caught.value)
