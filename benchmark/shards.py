"""ShardedDataset beside Hugging Face `datasets` streaming and LitData, and with ten times the data. Linux only.

    python -m venv peers && peers/bin/pip install datasets litdata pillow torchvision
    python benchmark/shards.py --peers peers/bin/python [--rows 200000] [--photos 3000] [--only speed|scale]

Each contender makes shuffled batches in a new process, with no loading workers. A row is 32 float32 features and a
label, in 16 Parquet files. A photo is a JPEG of 256 x 256 and a label, in 16 tar files, and is decoded. LitData reads
its own format, and the time to write that is not counted. The best of two passes counts.

The resume is that of a new process with an empty cache, from making the data set to the first batch in the middle
of a pass.
"""

import argparse
import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

SHARDS, WIDTH = 16, 32
BATCH = {"parquet": 256, "jsonl": 256, "tar": 64}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}


def write_rows(folder: Path, kind: str, rows: int, shards: int = SHARDS) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    draws = np.random.default_rng(0)
    for number in range(shards):
        path = folder / f"{number:03}.{kind}"
        if number >= SHARDS:
            shutil.copy(folder / f"{number % SHARDS:03}.{kind}", path)
            continue
        x, y = draws.random((rows // shards, WIDTH), np.float32), draws.integers(0, 10, rows // shards)
        if kind == "parquet":
            pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), WIDTH), "y": y}), path)
        else:
            pairs = zip(x.astype(float).round(4).tolist(), y.tolist(), strict=True)
            path.write_text("".join(json.dumps({"x": row, "y": label}) + "\n" for row, label in pairs))


def write_photos(folder: Path, count: int) -> None:
    import cv2
    from sklearn.datasets import load_sample_images

    folder.mkdir()
    draws, photos = np.random.default_rng(0), load_sample_images().images
    for number in range(SHARDS):
        with tarfile.open(folder / f"{number:03}.tar", "w") as archive:
            for row in range(count // SHARDS):
                top, left = draws.integers(0, (171, 384))
                jpeg = cv2.imencode(".jpg", photos[row % 2][top : top + 256, left : left + 256, ::-1])[1].tobytes()
                for name, content in (("jpg", jpeg), ("cls", b"%d" % (row % 2))):
                    member = tarfile.TarInfo(f"{number:03}-{row:05}.{name}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def fe_pipeline(folder: Path, kind: str):
    import fe
    from fe.dataset import ShardedDataset
    from fe.op.numpyop.univariate import ReadImage

    fe.enable_deterministic(0)
    data = ShardedDataset(folder, ["jpg", "cls"] if kind == "tar" else None)
    return fe.Pipeline(data, batch_size=BATCH[kind], ops=[ReadImage("jpg", "jpg")] * (kind == "tar"), num_process=0)


def passes_of_fe(folder: Path, kind: str):
    pipeline = fe_pipeline(folder, kind)
    return lambda epoch: pipeline("train", epoch)


def passes_of_datasets(folder: Path, kind: str):
    import datasets

    files = sorted(map(str, folder.iterdir()))
    data = datasets.load_dataset(
        "webdataset" if kind == "tar" else kind, data_files=files, split="train", streaming=True
    )
    data = data.select_columns(["jpg", "cls"]) if kind == "tar" else data
    buffer = 1000 if kind == "tar" else 10_000
    return lambda epoch: data.shuffle(epoch, buffer_size=buffer).with_format("numpy").iter(BATCH[kind])


def samples_for_litdata(path: Path):
    import pyarrow.parquet as pq
    from PIL import Image

    if path.suffix == ".parquet":
        table = pq.read_table(path)
        x = table["x"].combine_chunks().flatten().to_numpy().reshape(-1, WIDTH)
        yield from ({"x": row, "y": label} for row, label in zip(x, table["y"].to_pylist(), strict=True))
        return
    with tarfile.open(path) as archive, tempfile.TemporaryDirectory() as folder:
        archive.extractall(folder, filter="data")
        for photo in sorted(Path(folder).glob("*.jpg")):
            yield {"jpg": Image.open(photo), "cls": int(photo.with_suffix(".cls").read_text())}


def passes_of_litdata(folder: Path, kind: str):
    import litdata

    own = f"{folder}-litdata"
    litdata.optimize(
        samples_for_litdata, sorted(folder.iterdir()), own, chunk_bytes="8MB", num_workers=1, start_method="fork"
    )
    loader = litdata.StreamingDataLoader(litdata.StreamingDataset(own, shuffle=True), batch_size=BATCH[kind])
    return lambda epoch: loader


def speed(name: str, folder: Path, kind: str) -> dict:
    passes, runs = globals()[f"passes_of_{name}"](folder, kind), []
    key, size = ("jpg", 256 * 256 * 3) if kind == "tar" else ("x", WIDTH)
    for epoch in (1, 2):
        wall, cpu = time.perf_counter(), time.process_time()
        rows = sum(np.asarray(batch[key]).size for batch in passes(epoch)) // size
        runs.append((rows / (time.perf_counter() - wall), rows / (time.process_time() - cpu)))
    return {"rows": rows, "wall": max(run[0] for run in runs), "cpu": max(run[1] for run in runs)}


def whole_pass(folder: Path, kind: str) -> dict:
    pipeline = fe_pipeline(folder, kind)
    with pipeline("train") as loader:
        for step, _ in enumerate(loader):
            if step == len(loader) // 2:
                Path(f"{folder}.state").write_bytes(pickle.dumps((pipeline.state_dict(), loader.state_dict())))
    return {"peak": int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024}


def resume(folder: Path, kind: str) -> dict:
    state, cursor = pickle.loads(Path(f"{folder}.state").read_bytes())
    fe_pipeline(folder, kind)  # The imports are not timed.
    start, cpu = time.perf_counter(), time.process_time()
    pipeline = fe_pipeline(folder, kind)
    pipeline.load_state_dict(state)
    with pipeline("train") as loader:
        loader.load_state_dict(cursor)
        next(loader)
        return {"wall": time.perf_counter() - start, "cpu": time.process_time() - cpu}


def in_new_process(python: str, function: str, *arguments: object) -> dict:
    with tempfile.TemporaryDirectory() as home:
        caches = dict.fromkeys(["FE_DATA_DIR", "HF_HOME", "HOME", "TMPDIR"], home)
        command = [python, __file__, "--call", function, *map(str, arguments)]
        done = subprocess.run(command, env={**os.environ, **OFFLINE, **caches}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{function}{arguments} failed:\n{done.stderr[-3000:]}")
    return json.loads(re.findall(r"^result (.*)", done.stdout, re.MULTILINE)[-1])


def compare(root: Path, arguments: argparse.Namespace) -> None:
    write_rows(root / "parquet", "parquet", arguments.rows)
    write_photos(root / "tar", arguments.photos)
    contenders = {
        "fe": sys.executable,
        **dict.fromkeys(["datasets", "litdata"] * bool(arguments.peers), arguments.peers),
    }
    print("| data | reader | rows/s | rows per CPU second | fe is faster by | in CPU time |\n|---|---|---|---|---|---|")
    for kind, label, rows in (("parquet", "numeric rows", arguments.rows), ("tar", "JPEGs", arguments.photos)):
        found = {}
        for name, python in contenders.items():
            own = found[name] = in_new_process(python, "speed", name, root / kind, kind)
            if own["rows"] != rows // SHARDS * SHARDS:
                raise RuntimeError(f"A pass of {name} had {own['rows']} {label}.")
            ratios = " | ".join(f"{found['fe'][clock] / own[clock]:.2f}" for clock in ("wall", "cpu"))
            print(f"| {label} | {name} | {own['wall']:,.0f} | {own['cpu']:,.0f} | {ratios} |", flush=True)


def scale(root: Path) -> None:
    print("\n| format | rows | size | peak memory | time to resume | in CPU time |\n|---|---|---|---|---|---|")
    for kind, rows in (("parquet", 640_000), ("jsonl", 160_000)):
        for times in (1, 10):
            write_rows(folder := root / f"{kind}-{times}", kind, times * rows, times * SHARDS)
            size = sum(path.stat().st_size for path in folder.iterdir()) / 2**20
            peak = in_new_process(sys.executable, "whole_pass", folder, kind)["peak"]
            took = "{wall:.2f} s | {cpu:.2f} s".format(**in_new_process(sys.executable, "resume", folder, kind))
            print(f"| {kind} | {times * rows:,} | {size:.0f} MiB | {peak:.0f} MiB | {took} |", flush=True)
            shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", help="a Python that has datasets and litdata")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--photos", type=int, default=3000)
    parser.add_argument("--only", choices=["speed", "scale"])
    parser.add_argument("--call", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.call:
        function, *names, folder, kind = arguments.call
        print("\nresult", json.dumps(globals()[function](*names, Path(folder), kind)))
        return
    with tempfile.TemporaryDirectory() as root:
        if arguments.only != "scale":
            compare(Path(root), arguments)
        if arguments.only != "speed":
            scale(Path(root))


if __name__ == "__main__":
    main()
