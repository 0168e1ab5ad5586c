"""A run whose data and results are all in a bucket. `test_buckets.py` runs it, and it starts itself to be killed."""

import hashlib
import io
import json
import os
import signal
import subprocess
import sys
import tempfile

import bucket
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tiny import Hook, mlp, regression, weights

import fe
from fe._core.files import as_path, files_under, write_file
from fe.cli import main
from fe.dataset import ShardedDataset
from fe.trace.io import BestModelSaver, CSVLogger, ModelSaver, RestoreWizard, Traceability


def write_shards():
    rng = np.random.default_rng(0)
    for name in ("train-0", "train-1", "train-2", "eval-0"):
        columns = {key: pa.FixedSizeListArray.from_arrays(rng.normal(size=48).astype("f4"), 3) for key in "xy"}
        pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=8)
        write_file(f"s3://bucket/data/{name}.parquet", file.getvalue())


def train(out, events):
    """Two epochs of 6 steps. Returns the steps that it took, and hashes of its weights and files."""
    os.chdir(tempfile.mkdtemp(dir=os.environ["HOME"]))
    fe.enable_deterministic(1)
    model, steps = mlp("torch", name="m", dropout=0.2), []
    data = [ShardedDataset(f"s3://bucket/data/{mode}-*.parquet") for mode in ("train", "eval")]

    def after_step(system, data):
        steps.append(system.global_step)
        events.get(system.global_step, lambda: None)()

    traces = [
        *(ModelSaver(model, out), BestModelSaver(model, out), CSVLogger(f"{out}/log.csv"), Traceability(out)),
        *(RestoreWizard(f"{out}/state", every_steps=4), Hook(mode="train", on_batch_end=after_step)),
    ]
    pipeline = fe.Pipeline(*data, batch_size=8, num_process=0)
    fe.Estimator(pipeline, fe.Network(regression(model)), 2, traces=traces, log_steps=1).fit(verbose=0)
    names = [name for name in files_under(as_path(out)) if name.endswith((".pt", ".csv"))]
    files = {name: hashlib.sha256((as_path(out) / name).read_bytes()).hexdigest() for name in names}
    return {"steps": steps, "weights": weights(model).tobytes().hex(), "files": files, "local": os.listdir()}


if sys.argv[1:] == ["to be killed"]:
    train("s3://bucket/run", {10: lambda: os.kill(os.getpid(), signal.SIGKILL)})
else:
    write_shards()
    found = {"killed": subprocess.run([sys.executable, __file__, "to be killed"], check=False).returncode}
    found["resumed"] = train("s3://bucket/run", {11: lambda: bucket.drop(0.3)})
    found["unbroken"] = train(tempfile.mkdtemp(dir=os.environ["HOME"]), {})
    found["verified"] = main(["verify", "s3://bucket/run"])
    write_file("s3://bucket/data/train-1.parquet", b"other")
    found["verified after a change"] = main(["verify", "s3://bucket/run"])
    print(json.dumps(found))
