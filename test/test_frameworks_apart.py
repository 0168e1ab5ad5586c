"""Each framework works without the other, and both work in one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """
import sys
import fe

fe.Estimator
assert not {"torch", "tensorflow", "keras"} & set(sys.modules)
import quickstart

first, second = sys.argv[1:]
for backend in (first, second, first):
    estimator = quickstart.get_estimator(backend, epochs=1, max_train_steps_per_epoch=2)
    estimator.traces.append(fe.trace.io.TensorBoard(weight_histogram_freq="epoch"))
    estimator.fit(verbose=0)
    print(*sorted({"torch", "tensorflow"} & set(sys.modules)))
    if backend == "torch" and "tensorflow" not in sys.modules:
        import tensorflow as tf

        fe.enable_deterministic(0)
        quickstart.get_estimator("torch", epochs=1, max_train_steps_per_epoch=1).fit(verbose=0)
        tf.config.threading.set_inter_op_parallelism_threads(1)  # It raises once TensorFlow has started its devices.
"""


@pytest.mark.parametrize(("order", "alone"), [(("torch", "tf"), "torch"), (("tf", "torch"), "tensorflow")])
def test_one_framework_after_the_other(order, alone, tmp_path):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "apphub")))}
    done = subprocess.run([sys.executable, "-c", SCRIPT, *order], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [alone, "tensorflow torch", "tensorflow torch"]
