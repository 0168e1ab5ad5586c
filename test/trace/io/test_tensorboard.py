import io
import json
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from steering import STEPS, Checkpoints, Scripted, fit, make
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tiny import Hook, batches, dataset, estimator, mlp, regression

import fe
from fe._display._output import to_array
from fe._display.display import ImageDisplay
from fe.dataset import NumpyDataset
from fe.op.numpyop.univariate import ExpandDims, Minmax
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.meta import Repeat
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import LRScheduler
from fe.trace.io import TensorBoard
from fe.trace.io._events import pictures, values
from fe.trace.metric import Accuracy
from fe.util import Data, to_number

IMAGES = np.random.default_rng(0).integers(0, 256, (8, 28, 28), np.uint8)
LABELS = np.arange(8)


def events(log_dir, mode):
    import tensorflow as tf

    (path,) = log_dir.glob(f"*/{mode}/events.out.tfevents.*")
    return list(tf.compat.v1.train.summary_iterator(str(path)))


def written(log_dir, mode):
    """For each tag, its steps and values."""
    found = {}
    for event in events(log_dir, mode):
        for value in event.summary.value:
            found.setdefault(value.tag, []).append((event.step, value))
    return found


def steps(log_dir, mode):
    return {tag: [step for step, _ in series] for tag, series in written(log_dir, mode).items()}


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def train_lenet(framework, log_dir):
    if framework == "torch":
        from fe.architecture.pytorch import LeNet
    else:
        from fe.architecture.tensorflow import LeNet
    model, data = fe.build(LeNet, "adam", model_name=framework), NumpyDataset({"raw": IMAGES, "y": LABELS})
    ops = [Minmax("raw", "x"), ExpandDims("x", "x", axis=0 if framework == "torch" else -1)]
    network = [ModelOp(model, "x", "y_pred"), CrossEntropy(("y_pred", "y"), "ce"), UpdateOp(model, "ce")]
    board = TensorBoard(log_dir, 1, True, "raw", "epoch", True, "epoch", "y_pred", "y", "x", hparams={"note": "a"})
    pipeline = fe.Pipeline(data, data, batch_size=4, ops=ops, num_process=0, shuffle=False)
    run = fe.Estimator(pipeline, fe.Network(network), 1, traces=[board, Accuracy("y", "y_pred")], log_steps=1)
    return model, run.fit(verbose=0).history


@pytest.fixture(scope="module")
def lenet(tmp_path_factory):
    log_dir = tmp_path_factory.mktemp("logs")
    return log_dir, *train_lenet("torch", log_dir)


def test_a_torch_histogram_as_tensorflow_reads_it(lenet):
    log_dir, model, _ = lenet
    ((step, value),) = written(log_dir, "train")["torch_fc1/bias"]
    bias = to_number(model.fc1.bias).astype("f8")
    assert (step, value.histo.num, value.histo.min, value.histo.max) == (2, 64, bias.min(), bias.max())
    assert list(value.histo.bucket) == np.histogram(bias, 30)[0].tolist()
    painted = pixels(written(log_dir, "train")["torch_fc2/weight/image"][0][1].image.encoded_image_string)
    weight = to_number(model.fc2.weight)
    np.testing.assert_allclose(painted, (weight - weight.min()) / np.ptp(weight) * 255, atol=0.501)


def test_a_keras_run_as_the_accumulator_reads_it(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, history = train_lenet("tf", tmp_path)
    reader = EventAccumulator(str(next(tmp_path.glob("*/train")))).Reload()
    assert {event.step: event.value for event in reader.Scalars("ce")} == history["train"]["ce"]
    assert reader.Histograms(f"tf_{model.layers[-2].name}/bias_0")[0].histogram_value.num == 64
    assert reader.Images(f"tf_{model.layers[0].name}/kernel_0/image")[0].width == 6 * 4 - 1
    assert [node.op for node in reader.Graph().node].count("Conv2D") == 3


@given(st.lists(st.floats(width=32), min_size=1))
def test_a_histogram_counts_every_finite_value(numbers):
    histo = values.histogram("tag", np.array(numbers, "f4")).histo
    assert sum(histo.bucket) == histo.num == np.isfinite(numbers).sum()
    assert len(histo.bucket) == len(histo.bucket_limit) == len(set(histo.bucket_limit))


@pytest.mark.parametrize(
    ("frequency", "expected"),
    [
        (2, {"mse": [2, 4, 6], "m_lr": [2, 4, 6], "mse/epoch_mean": [3, 6]}),
        ("5s", {"mse": [5], "m_lr": [5], "mse/epoch_mean": [3, 6]}),
        ("epoch", {"mse": [3, 6]}),
        ("2e", {"mse": [6]}),
    ],
)
def test_frequencies(tmp_path, frequency, expected):
    model = mlp("torch", name="m")
    traces = [TensorBoard(tmp_path, frequency), LRScheduler(model, lambda step: 0.1), Scripted([[1, 2], [3, 4]], "f1")]
    run = make(model, traces, epochs=2, log_steps=None)
    run.fit(verbose=0)
    run.test(verbose=0)
    assert steps(tmp_path, "train") == expected
    assert steps(tmp_path, "eval") == {"mse": [3, 6], "f1/0": [3, 6], "f1/1": [3, 6]}
    assert steps(tmp_path, "test") == {"mse": [6]}


def test_mistakes_are_explained(tmp_path):
    with pytest.raises(ValueError, match="update_freq takes a number of steps"):
        TensorBoard(update_freq="daily")
    with pytest.raises(ValueError, match="embedding_labels needs a key, or None, for each"):
        TensorBoard(write_embeddings=["a", "b"], embedding_labels="y")
    with pytest.raises(fe.GraphError, match="Did you mean 'y_pred'"):
        fit(mlp("torch"), [TensorBoard(tmp_path, write_images="y_perd")])
    with pytest.raises(fe.DataError, match="cannot show 'x' as images"):
        fit(mlp("torch"), [TensorBoard(tmp_path, 1, write_images="x")])


def test_runs_of_one_second_have_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda pattern: "20300101-000000")
    for _ in range(2):
        board = TensorBoard(tmp_path, update_freq=1)
        board.system = SimpleNamespace(mode="train", global_step=1, epoch_idx=1)
        board.on_begin(Data())
        board.on_batch_end(Data({"ce": 0.5}))
    assert sorted(path.parent.name for path in tmp_path.glob("*/train")) == ["20300101-000000", "20300101-000000-2"]


def test_layouts_give_the_same_pictures():
    import tensorflow as tf
    import torch

    batch = np.random.default_rng(0).integers(0, 256, (2, 3, 4, 3), np.uint8)  # Either axis could hold the channels.
    for value in (batch, batch / 255, tf.constant(batch), torch.tensor(batch).permute(0, 3, 1, 2), list(batch)):
        np.testing.assert_array_equal(pictures.to_pictures(value, "x", True, 9), batch)
    (stretched,) = pictures.to_pictures(np.array([[-1, 0.5, 1, np.nan]]), "x", False, 9)
    assert stretched.ravel().tolist() == [0, 191, 255, 0]


def test_a_display_that_a_trace_writes_in_eval(tmp_path):
    display = ImageDisplay(image=IMAGES[0])
    writer = Hook(outputs="shown", mode="eval", on_epoch_end=lambda _, data: data.write_without_log("shown", display))
    fit(mlp("torch"), [TensorBoard(tmp_path, write_images="shown"), writer], epochs=1)
    ((_, value),) = written(tmp_path, "eval")["shown"]
    np.testing.assert_array_equal(pixels(value.image.encoded_image_string), to_array(display.prepare()))


def test_the_graph_follows_keys_into_control_ops(tmp_path):
    model = mlp("torch", name="m")
    ops = [Repeat(ModelOp(model, "x", "x"), 2), *regression(model)]
    estimator(ops, batches(1), with_eval=True, traces=TensorBoard(tmp_path)).fit(verbose=0)
    train, held_out = (
        {
            node.name: node
            for e in events(tmp_path, mode)
            if e.graph_def
            for node in GraphDef.FromString(e.graph_def).node
        }
        for mode in ("train", "eval")
    )
    assert train["Network/ModelOp/forward"].input[0] == "Network/Repeat/ModelOp/x"
    assert train["Network/MeanSquaredError/forward"].input == ["Network/ModelOp/y_pred", "Data/y"]
    assert train["Network/ModelOp/m/0"].attr["weights"].s == b"weight (4, 3), bias (4,)"
    assert all(name in train for node in train.values() for name in node.input)
    assert train.keys() - held_out.keys() == {"Network/UpdateOp/forward"}


def test_embeddings_by_step_and_data_set_with_awkward_labels(tmp_path):
    rows = batches(1)
    rows[0]["name"] = np.array(["a\tb", "", "c\nd", "é"])
    pipeline = fe.Pipeline(dataset(rows), {"a/b": dataset(rows), "a_b": dataset(rows)}, batch_size=4, shuffle=False)
    board = TensorBoard(tmp_path, embedding_freq=2, write_embeddings=["x", "y"], embedding_labels=["name", None])
    fe.Estimator(pipeline, fe.Network(regression(mlp("tf"))), 2, traces=board).fit(verbose=0)
    (folder,) = tmp_path.glob("*/train/*/x")
    assert folder.parent.name == "00002" and len(list(tmp_path.glob("*/eval/00002/*/tensors.tsv"))) == 4
    assert (folder / "metadata.tsv").read_text("utf-8").splitlines() == ["a b", "(empty)", "c d", "é"]
    np.testing.assert_array_equal(np.loadtxt(folder / "tensors.tsv", "f4"), rows[0]["x"])


def test_a_resume_from_anywhere_leaves_the_same_logs(tmp_path):
    def run(epochs, resume=None):
        model = mlp("torch", name="m")
        kept = Checkpoints(resume)
        fit(model, [TensorBoard(tmp_path, 1, weight_histogram_freq=STEPS, write_embeddings="y_pred"), kept], epochs)
        logs = [
            (e.step, str(e.summary), e.graph_def) for mode in ("train", "eval", ".") for e in events(tmp_path, mode)
        ]
        return kept, (logs, {path: path.read_bytes() for path in tmp_path.rglob("*.*") if "tfevents" not in path.name})

    kept, expected = run(2)
    for state in kept.kept:
        with open(next(tmp_path.glob("*/train/events*")), "ab") as file:
            file.write(b"\x20\x00\x00")  # A torn record.
        assert run(2, state)[1] == expected
    run(1, kept.after("train", 1, 2))
    assert [path.name for path in tmp_path.glob("*/*/0*")] == ["00003"] * 2
    assert len(list(tmp_path.iterdir())) == 1


def test_a_file_that_lost_its_end_stays_readable(tmp_path):
    model = mlp("torch")
    fit(model, [TensorBoard(tmp_path, 1), kept := Checkpoints()], epochs=1)
    path = next(tmp_path.glob("*/train/events*"))
    path.write_bytes(path.read_bytes()[:-5])
    fit(model, [TensorBoard(tmp_path, 1), Checkpoints(kept.kept[-1])], epochs=2)
    assert steps(tmp_path, "train") == {"mse": [1, 2, 3, 4, 5, 6], "mse/epoch_mean": [6]}


def test_a_torch_run_does_not_import_tensorflow(tmp_path):
    here = Path(__file__)
    paths = [str(here.parent), str(here.parents[2] / "support"), str(here.parents[3])]
    script = (
        f"import sys; sys.path[:0] = {paths!r}\n"
        f"from {here.stem} import train_lenet; train_lenet('torch', {str(tmp_path)!r})\n"
        "print({'tensorflow', 'keras'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True).stdout == "set()\n"


@pytest.fixture
def server(lenet):
    """A function that fetches a route of a real TensorBoard, once that has something to give."""
    options = ["--logdir", str(lenet[0]), "--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    # As for a user who has only torch.
    script = "import sys; sys.modules['tensorflow'] = None; from tensorboard.main import run_main; run_main()"
    command = [sys.executable, "-c", script, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(match[0] for line in process.stderr if (match := re.search(r"http://127[\d.:]+", line)))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def fetch(route, **query):
                with opener.open(f"{address}/data/{route}?{urllib.parse.urlencode(query)}", timeout=60) as reply:
                    body = reply.read()
                    return json.loads(body) if "json" in reply.headers["Content-Type"] else body

            for _ in range(600):
                if sum(map(len, fetch("plugin/scalars/tags").values())) == 4 and fetch("plugin/projector/runs"):
                    break
                time.sleep(0.1)
            yield fetch
        finally:
            process.kill()


def test_a_real_server_returns_everything(lenet, server):
    log_dir, model, history = lenet
    name = next(log_dir.iterdir()).name
    train, held_out = f"{name}/train", f"{name}/eval"
    scalars = server("plugin/scalars/scalars", run=train, tag="ce")
    assert {step: value for _, step, value in scalars} == history["train"]["ce"]
    ((_, _, buckets),) = server("plugin/histograms/histograms", run=train, tag="torch_fc1/bias")
    assert sum(count for _, _, count in buckets) == 64

    (image,) = server("plugin/images/images", run=held_out, tag="raw")
    grid = pixels(server("plugin/images/individualImage", **dict(urllib.parse.parse_qsl(image["query"]))))
    np.testing.assert_array_equal(grid[30:, :28], IMAGES[2])
    assert b'name: "Network/ModelOp/torch/conv1"' in server("plugin/graphs/graph", run=train)

    query = {"run": held_out, "name": "y_pred:00002"}
    vectors = np.frombuffer(server("plugin/projector/tensor", **query), "f4").reshape(8, 10)
    import torch

    np.testing.assert_allclose(vectors, to_number(model(torch.tensor(IMAGES[:, None] / 255).float())), atol=1e-4)
    assert server("plugin/projector/metadata", **query).split() == [b"%d" % label for label in LABELS]
    assert pixels(server("plugin/projector/sprite_image", **query)).shape == (96, 96, 3)

    request = {"experimentName": "", "sliceSize": 9, "allowedStatuses": ["STATUS_UNKNOWN"]}
    (group,) = server("plugin/hparams/session_groups", request=json.dumps(request))["sessionGroups"]
    settings = {"epochs": 1, "batch_size": 4, "torch_optimizer": "Adam", "torch_initial_lr": 0.001, "note": "a"}
    assert group["hparams"] == settings
    assert {"group": "eval", "tag": "accuracy"} in [metric["name"] for metric in group["metricValues"]]
