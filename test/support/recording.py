"""What the recorded runs are built from, and what is kept of each: its hooks, batches, weights, history and files.

This module and the scripts use the documented API alone, so that any release can run them. A change to the data or
the models here makes all the records stale.
"""

import csv
import importlib
import itertools
import json
import random
import zlib
from pathlib import Path

import numpy as np

import fe
from fe.dataset import NumpyDataset
from fe.op.numpyop import NumpyOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.io import RestoreWizard
from fe.util import to_number

STORED = Path(__file__).resolve().parents[1] / "stored"
RESTART = "the script starts again"
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}
"""For weights, losses and scores, whose float32 sums another processor may take in another order."""


def columns(size, first=0):
    """Rows with the ids from `first`. The values are multiples of 1/32, and so the same on any processor."""
    draws = np.random.RandomState(first).randint(-32, 33, (2, size, 3)).astype("f4") / 32
    return {"id": np.arange(first, first + size), "x": draws[0], "y": (draws[1] + draws[0][:, ::-1]) / 2}


def rows(size, first=0):
    return NumpyDataset(columns(size, first))


def samples(size, first=0):
    table = columns(size, first)
    return [{key: column[at] for key, column in table.items()} for at in range(size)]


class Stream:
    """Samples without a length, which can be read again from the start."""

    def __init__(self, size, first=0):
        self.size, self.first = size, first

    def __iter__(self):
        return iter(samples(self.size, self.first))


class Jitter(NumpyOp):
    """A user's op that draws from the global generators."""

    def forward(self, data, state):
        return data + np.float32(np.random.randint(-64, 65) / 256 + random.randrange(16) / 256)


def pipeline(train=None, held_out=None, test=None, batch_size=4, ops=(), **options):
    """By default 10 rows to train on and 6 to evaluate, so that both end in a short batch."""
    train, held_out = rows(10) if train is None else train, rows(6, 100) if held_out is None else held_out
    ops = [Jitter("x", "x", mode="train"), *ops]
    return fe.Pipeline(train, held_out, test, batch_size, ops, **{"num_process": 0, **options})


def regression(model, inputs="x", **update):
    return [
        ModelOp(model, inputs, "y_pred"),
        MeanSquaredError(("y_pred", "y"), "mse"),
        UpdateOp(model, "mse", **update),
    ]


def _torch_mlp(values, noisy):
    import torch

    class Dropout(torch.nn.Dropout):
        """Draws with `torch.rand`, as the masks of torch's own differ between builds with and without MKL."""

        def forward(self, x):
            return x * (torch.rand(x.shape) >= self.p) / (1 - self.p) if self.training else x

    first, last = (torch.nn.Linear(*kernel.shape) for kernel, _ in values)
    for layer, (kernel, bias) in zip((first, last), values, strict=True):
        layer.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
    noise = [torch.nn.BatchNorm1d(first.out_features, eps=0.01), Dropout(0.25)] if noisy else []
    return torch.nn.Sequential(first, torch.nn.Tanh(), *noise, last)


def _keras_mlp(values, noisy):
    import keras

    first, last = keras.layers.Dense(len(values[0][1]), "tanh"), keras.layers.Dense(len(values[1][1]))
    noise = [keras.layers.BatchNormalization(epsilon=0.01), keras.layers.Dropout(0.25)] if noisy else []
    model = keras.Sequential([keras.Input(values[0][0].shape[:1]), first, *noise, last])
    for layer, pair in zip((first, last), values, strict=True):
        layer.set_weights(pair)
    return model


class Witness(Trace):
    """Notes each hook but `on_batch_begin`, which would force single steps.

    A line reads `hook mode epoch ds_id batch step`. Those of a batch go on with its ids and a checksum of its `x`.
    """

    def __init__(self, note, label="", inputs=("id", "x"), **options):
        super().__init__(inputs=inputs, **options)
        self.note, self.label = note, label

    def _saw(self, hook, *details):
        system = self.system
        place = (system.mode, system.epoch_idx, system.ds_id or "-", system.batch_idx, system.global_step)
        self.note(" ".join(map(str, (self.label + hook, *place, *details))))

    def _saw_batch(self, hook, data):
        ids, x = to_number(data["id"]), np.ascontiguousarray(to_number(data["x"]))
        checksum = zlib.crc32(f"{x.dtype}{x.shape}".encode() + x.tobytes())
        self._saw(hook, f"[{','.join(map(str, ids.tolist()))}]", f"{checksum:08x}")

    def on_begin(self, data):
        self._saw("begin")

    def on_epoch_begin(self, data):
        self._saw("epoch_begin")

    def on_batch_end(self, data):
        self._saw_batch("batch_end", data)

    def on_epoch_end(self, data):
        self._saw("epoch_end")

    def on_end(self, data):
        self._saw("end")


class FullWitness(Witness):
    def on_batch_begin(self, data):
        self._saw_batch("batch_begin", data)


class Stop(Trace):
    """Sets `stop_training` in `hook`, when the attributes of the system are those in `place`."""

    def __init__(self, hook, **place):
        super().__init__()
        self.hook, self.place = hook, place

    def _reach(self, hook):
        if hook == self.hook and all(getattr(self.system, name) == value for name, value in self.place.items()):
            self.system.stop_training = True

    def on_begin(self, data):
        self._reach("on_begin")

    def on_epoch_begin(self, data):
        self._reach("on_epoch_begin")

    def on_batch_end(self, data):
        self._reach("on_batch_end")

    def on_epoch_end(self, data):
        self._reach("on_epoch_end")

    def state_dict(self):
        return {}


class StopBeforeBatch(Stop):
    def on_batch_begin(self, data):
        self._reach("on_batch_begin")


class Run:
    """One start of a script, which builds its models and its Estimator here so that they are recorded.

    Args:
        folder: Where the script may write.
        framework: "torch" or "tf".
        strategy: The Estimator's.
        first: Whether this is the start that is cut short, of a script that is started twice.
        seed: For `enable_deterministic`, or None to do without.
    """

    def __init__(self, folder, framework="torch", strategy=None, first=False, seed=3):
        self.folder, self.framework, self.strategy, self.first = Path(folder), framework, strategy, first
        self.events, self.models, self.summary = [], {}, None
        if framework == "tf":  # The import draws from `random`, from which Keras's layers take their seeds.
            importlib.import_module("keras")
        if seed is not None:
            fe.enable_deterministic(seed)

    def optimizer(self, name="SGD", lr=0.1, **settings):
        settings = settings or ({"momentum": 0.5} if name == "SGD" else {})
        if self.framework == "torch":
            import torch

            return lambda parameters: getattr(torch.optim, name)(parameters, lr, **settings)
        import keras

        return lambda: getattr(keras.optimizers, name)(lr, **settings)

    def model(self, name="net", optimizer=None, noisy=False, sizes=(3, 3, 3)):
        """Two dense layers. With `noisy`, batch norm and dropout lie between them."""
        draws = np.random.RandomState(len(self.models))
        values = [
            [draws.randint(-24, 25, size).astype("f4") / 32 for size in (shape, shape[1])]
            for shape in itertools.pairwise(sizes)
        ]
        make = _torch_mlp if self.framework == "torch" else _keras_mlp
        self.models[name] = fe.build(lambda: make(values, noisy), optimizer or self.optimizer(), model_name=name)
        return self.models[name]

    def witness(self, label, **options):
        return Witness(self.events.append, f"{label}:", **options)

    def pause(self, hook=None, **place):
        """The traces that pause the first start at `place`, and resume the second."""
        stop = StopBeforeBatch if hook == "on_batch_begin" else Stop
        return [stop(hook if self.first else None, **place), RestoreWizard(self.folder / "checkpoints", keep=1)]

    def estimator(self, data=None, ops=None, epochs=2, traces=(), **options):
        witness = Witness if "steps_per_execution" in options else FullWitness
        return fe.Estimator(
            pipeline() if data is None else data,
            fe.Network(ops or regression(self.model())),
            epochs,
            traces=[witness(self.events.append), *traces],
            strategy=self.strategy,
            **{"log_steps": 1, **options},
        )

    def fit(self, *arguments, **options):
        estimator = self.estimator(*arguments, **options)
        self.summary = estimator.fit(verbose=0)
        return estimator

    def outcome(self):
        """The events, which must match exactly, and the numbers by name, which must match within `TOLERANCE`."""
        numbers = {f"weights of {name}": _weights(model) for name, model in self.models.items()}
        steps = {}
        for mode, keys in self.summary.history.items():
            for key, values in keys.items():
                steps[f"{mode} {key}"] = " ".join(map(str, values))
                numbers[f"{mode} {key}"] = _flat(values.values())
        for path in sorted(self.folder.glob("out/[!.]*")):
            numbers.update(_read(path))
        return {"events": self.events, "steps": steps, "numbers": numbers}


def _flat(values):
    return [float(f"{number:.7g}") for value in values for number in np.ravel(to_number(value)).tolist()]


def _weights(model):
    return _flat(model.state_dict().values() if hasattr(model, "named_parameters") else model.get_weights())


def _read(path):
    if path.suffix == ".pt":
        import torch

        return {path.name: _flat(torch.load(path, weights_only=True).values())}
    with path.open(newline="") as file:
        table = list(csv.DictReader(file))
    return {
        f"{path.name} {mode} {key}": _flat(float(row[key]) for row in table if row["mode"] == mode and row[key])
        for mode in ("train", "eval")
        for key in table[0]
        if key not in ("mode", "ds_id")
    }


def play(script, folder, **options):
    """Start `script` once, and return its outcome."""
    run = Run(folder, **options)
    script(run)
    return run.outcome()


def joined(first, second):
    """The outcome of two starts of one script."""
    return {**second, "events": [*first["events"], RESTART, *second["events"]]}


def after_restart(record):
    """What the second start alone should give."""
    return {**record, "events": record["events"][record["events"].index(RESTART) + 1 :]}


def stored(group):
    return json.loads((STORED / "runs" / f"{group}.json").read_text())


def assert_same(found, record):
    assert found["events"] == record["events"], _first_difference(found["events"], record["events"])
    assert found["steps"] == record["steps"], f"The history has {found['steps']}, but had {record['steps']}."
    assert set(found["numbers"]) == set(record["numbers"]), set(found["numbers"]) ^ set(record["numbers"])
    for name, values in record["numbers"].items():
        np.testing.assert_allclose(found["numbers"][name], values, **TOLERANCE, err_msg=name, strict=True)


def _first_difference(found, recorded):
    at, (now, then) = next(pair for pair in enumerate(itertools.zip_longest(found, recorded)) if len(set(pair[1])) > 1)
    return (
        f"Event {at} differs (hook mode epoch ds_id batch step [ids] checksum).\n"
        f"after:    {recorded[max(at - 3, 0) : at]}\nrecorded: {then}\nfound:    {now}"
    )
