"""What Ray sends, between a caller and a worker that have different devices. Nothing here starts Ray."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tiny

from fe._engine.job import Job
from fe.backend._dispatch import handle_of
from fe.distribute._payload import Receiver, Sender


@pytest.mark.parametrize(("asked", "there"), [(True, "float16"), ("bfloat16", "bfloat16")])
def test_mixed_precision_is_settled_on_the_worker(framework, asked, there, monkeypatch):
    model = tiny.mlp(framework, mixed_precision=asked)
    estimator = tiny.estimator(tiny.regression(model))
    (job := Job(estimator, verbose=0)).prepare()
    sender, receiver, before = Sender(job), Receiver(), tiny.weights(model)
    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr("fe._build._precision", lambda asked, _: "float16" if asked is True else asked or None)
        job = receiver.open(sender.payload)
    (twin,) = job.estimator.network.runtime.models()
    assert (handle_of(twin).record.precision, bool(handle_of(twin).record.scaler)) == (there, there == "float16")
    job.run()
    sender.take_outcome(receiver.outcome())
    assert np.array_equal(tiny.weights(model), tiny.weights(twin)) and not np.array_equal(tiny.weights(model), before)


@pytest.mark.parametrize(("given", "expected"), [(None, "true"), ("false", "false")])
def test_tensorflow_is_told_not_to_take_whole_gpus(given, expected):
    name = "TF_FORCE_GPU_ALLOW_GROWTH"
    environment = {key: value for key, value in {**os.environ, name: given}.items() if value is not None}
    code = f"import os, fe; print(os.environ['{name}'])"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == expected
