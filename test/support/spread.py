"""Runs whose results must not depend on the number of workers. Each takes a Setting and returns what it saw."""

import csv
import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
import tiny

import fe
from fe.backend import cast, clip_by_value, reduce_max, reduce_sum, set_lr
from fe.dataset import BatchDataset, GeneratorDataset, NumpyDataset
from fe.op import numpyop
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import CrossEntropy, MeanSquaredError
from fe.op.tensorop.meta import Sometimes, While
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import EpochScheduler
from fe.trace import Trace
from fe.trace.adapt import EMA, ChooseThreshold, EarlyStopping, Freeze, LRScheduler
from fe.trace.io import BestModelSaver, CSVLogger, RestoreWizard, TestCase, TestReport
from fe.trace.metric import Accuracy, ConfusionMatrix, MeanAbsoluteError, Sensitivity, TorchMetric
from fe.util import to_number

SCENARIOS = {}


@dataclasses.dataclass
class Setting:
    framework: str
    strategy: object
    folder: Path
    rank: int = 0
    barrier: object = lambda: None

    def model(self, seed=0, name="net", **options):
        return tiny.mlp(self.framework, seed=seed, name=name, optimizer=tiny.sgd(self.framework, 0.1, 0.9), **options)

    def estimator(self, ops, data=None, epochs=2, pipeline=(), batch_size=5, loading=None, **options):
        """By default 21 rows in batches of 5, and 11 to evaluate, so that the last batches have one row."""
        held_out = NumpyDataset(rows(11, 2))
        data = NumpyDataset(rows(21)) if data is None else data
        loader = fe.Pipeline(data, held_out, held_out, batch_size, list(pipeline), 0, **(loading or {}))
        options = {"log_steps": 1, "strategy": self.strategy, **options}
        return fe.Estimator(loader, fe.Network(ops), epochs, **options)


def scenario(fn):
    def run(setting):
        fe.enable_deterministic(3)
        return fn(dataclasses.replace(setting, folder=setting.folder / fn.__name__))

    SCENARIOS[fn.__name__] = run
    return run


def rows(count, seed=1):
    rng = np.random.default_rng(seed)
    columns = {key: rng.normal(size=(count, 3)).astype("f4") for key in "xy"}
    return {**columns, "id": np.arange(count), "label": rng.integers(0, 3, count)}


def samples(count):
    columns = rows(count)
    return ({key: values[at] for key, values in columns.items()} for at in range(count))


def seen(estimator, **more):
    system = estimator.system
    history = {mode: dict(keys) for mode, keys in system.summary.history.items()}
    weights = np.concatenate([tiny.weights(model) for model in estimator.network.runtime.models()])
    return {"weights": weights, "history": history, "at": (system.epoch_idx, system.global_step), **more}


def fitted(estimator, **options):
    estimator.fit(verbose=0, **options)
    return seen(estimator)


def assert_alike(found, expected, where="", tolerance=1e-6):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_alike(found[key], expected[key], f"{where}/{key}", tolerance)
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_alike(*pair, f"{where}/{at}", tolerance)
    elif np.asarray(expected).dtype.kind == "f":
        assert np.shape(found) == np.shape(expected), where
        relative = 0 if where.endswith("weights") else 2 * tolerance
        np.testing.assert_allclose(found, expected, rtol=relative, atol=tolerance, err_msg=where)
    else:
        np.testing.assert_equal(found, expected, err_msg=where)


class Witness(Trace):
    """A user's trace, which keeps what it is shown."""

    def __init__(self, inputs=("id", "y_pred", "mse"), mode=None, every_worker=False):
        super().__init__(inputs=inputs, mode=mode)
        self.keys, self.every_worker, self.before, self.after = inputs, every_worker, [], []

    def on_batch_begin(self, data):
        self.before.append(data["id"].numpy().tolist())

    def on_batch_end(self, data):
        self.after.append({key: to_number(data[key]).copy() for key in self.keys})


class Labels(Accuracy):
    """A metric that also logs a value for each sample."""

    def measure(self, data):
        data.write_per_instance_log("guess", to_number(data["y_pred"]).argmax(1))
        return super().measure(data)


class Shrink(Trace):
    """Alters the model by an amount that depends on the whole batch and on another trace."""

    every_worker = True

    def __init__(self, model):
        super().__init__(inputs=("id", "signal"), mode="train")
        self.model = model

    def on_batch_end(self, data):
        factor = 1 - float(to_number(data["id"]).sum()) * float(data["signal"])
        if tiny.is_torch(self.model):
            self.model[0].bias.data *= factor
        else:
            self.model.weights[1].assign(self.model.weights[1] * factor)


@scenario
def a_threshold_a_gradient_norm_and_a_metric_of_torchmetrics(setting):
    traces = [ChooseThreshold("label", "y_pred", 0.7, positive=2), Sensitivity("label", "y_pred", positive=2)]
    if setting.framework == "torch":
        from torchmetrics.classification import MulticlassAUROC

        traces.append(TorchMetric(MulticlassAUROC(3), ("y_pred", "label")))
    estimator = setting.estimator(tiny.regression(setting.model(), log_norm="norm"), epochs=1, traces=traces)
    estimator.pipeline = fe.Pipeline(rows(21), rows(11, 2), rows(11, 3), 5, num_process=0)
    estimator.fit(verbose=0)
    estimator.test(verbose=0)
    return seen(estimator)


@scenario
def uneven_batches_with_clipping(setting):
    model, witness = setting.model(), Witness()
    metrics = [Accuracy("label", "y_pred"), ConfusionMatrix("label", "y_pred", 3), MeanAbsoluteError("y", "y_pred")]
    jitter = numpyop.LambdaOp(lambda x: x + np.random.normal(0, 0.1, 3).astype("f4"), "x", "x", mode="train")
    ops = tiny.regression(model, clip_norm=0.5, clip_value=0.3)
    estimator = setting.estimator(ops, pipeline=[jitter], traces=[*metrics, witness])
    estimator.fit(verbose=0)
    return seen(estimator, before=witness.before, after=witness.after)


@scenario
def two_models_accumulation_and_a_random_branch(setting):
    first, second = setting.model(name="first"), setting.model(1, "second")
    ops = [
        Sometimes(LambdaOp(lambda x: x * 0.5, "x", "x", mode="train")),
        ModelOp(first, "x", "z"),
        ModelOp(second, "z", "y_pred"),
        MeanSquaredError(("y_pred", "y"), "mse"),
        UpdateOp(first, "mse", merge_grad=3, clip_norm=0.3),
        UpdateOp(second, "mse"),
    ]
    return fitted(setting.estimator(ops))


@scenario
def losses_that_count_and_sum(setting):
    models = [setting.model(seed, f"net{seed}") for seed in range(4)]
    found = fitted(setting.estimator(counting(*models), loading={"shuffle": False}))
    del found["history"]["train"]["both"]  # For a single step, workers average such a loss by their samples.
    return found


def counting(built_in, named, summed, mixed):
    """Ops that train each model by a loss of its kind. Labels are left out unevenly, and on some workers wholly."""

    def labels(y):
        kept = cast(y[:, 0] > 0, "int64")
        return cast(y[:, 1] > 0, "int64") * kept - 100 * (1 - kept), cast(kept, "float32")

    def masked(p, y, kept):
        return reduce_sum(reduce_sum((p - y) ** 2, 1) * kept) / reduce_sum(kept)

    return [
        LambdaOp(labels, "y", ("class", "kept")),
        *(ModelOp(model, "x", key) for model, key in ((built_in, "y_pred"), (named, "b"), (summed, "c"), (mixed, "d"))),
        CrossEntropy(("y_pred", "class"), "ce", from_logits=True),
        LambdaOp(masked, ("b", "y", "kept"), "masked"),
        LambdaOp(lambda p, y: reduce_sum((p - y) ** 2) / 50, ("c", "y"), "summed"),
        CrossEntropy(("d", "class"), "d_ce", from_logits=True),
        MeanSquaredError(("d", "y"), "mse"),
        LambdaOp(lambda ce, mse: ce + mse / 2, ("d_ce", "mse"), "both"),
        UpdateOp(built_in, "ce", merge_grad=2),
        UpdateOp(named, "masked", count="kept"),
        UpdateOp(summed, "summed", count="sum", merge_grad=2),
        UpdateOp(mixed, "both"),
    ]


@scenario
def a_loop_with_other_passes_on_each_worker(setting):
    cell, head = setting.model(name="cell"), setting.model(1, "head")
    data = NumpyDataset(rows(21))
    passes = numpyop.LambdaOp(lambda at: np.float32([at % 5 // 2 * 1.5 // 1]), "id", "n")

    def advance(x, z, n):
        return x + clip_by_value(n, 0, 1) * (z - x), n - 1

    body = [ModelOp(cell, "x", "z"), LambdaOp(advance, ("x", "z", "n"), ("x", "n"))]
    ops = [While(body, lambda n: reduce_max(n) > 0), *tiny.regression(head), UpdateOp(cell, "mse")]
    return fitted(setting.estimator(ops, data, pipeline=[passes], loading={"shuffle": False}))


@scenario
def a_loop_that_updates(setting):
    model = setting.model()
    forward = tiny.regression(model)[:2]
    count = LambdaOp(lambda passes: passes + 1, "passes", "passes")
    loop = While([*tiny.regression(model), count], lambda mse: mse > 0.8, max_iter=3)
    ops = [*forward, LambdaOp(lambda mse: mse * 0, "mse", "passes"), loop]
    estimator = setting.estimator(ops, epochs=1, monitor_names="passes")
    estimator.pipeline = fe.Pipeline(NumpyDataset(rows(31)), batch_size=5, num_process=0)
    return fitted(estimator)


@scenario
def traces_that_steer_and_save(setting):
    model = setting.model()
    saver = BestModelSaver(model, setting.folder, "mse", load_best_final=True)
    traces = [
        LRScheduler(model, lambda step: 0.05 / step if step < 11 else 1.0),
        tiny.Hook(outputs="signal", on_batch_end=lambda _, data: data.write_without_log("signal", 0.002)),
        Shrink(model),
        Freeze(model, 0, until_epoch=1),
        EMA(model, 0.5),
        EarlyStopping("mse", patience=1),
        saver,
        Labels("label", "y_pred"),
        CSVLogger(setting.folder / "log.csv", instance_id_key="id", mode="eval"),
    ]
    estimator = setting.estimator(tiny.regression(model, clip_norm=0.5), epochs=9, traces=traces)
    estimator.fit(verbose=0)
    with open(setting.folder / "log.csv", encoding="utf-8-sig") as file:
        logged = [(row["epoch"], row["instance_id"], row["accuracy"], row["guess"]) for row in csv.DictReader(file)]
    files = sorted(path.name for path in setting.folder.iterdir())
    return seen(estimator, best=saver.best, path=Path(saver.model_path).name, files=files, logged=logged)


@scenario
def weight_decay_and_a_stop_within_an_epoch(setting):
    model = setting.model()

    def steer(system, data):
        set_lr(model, 0.05, weight_decay=0.1)
        system.stop_training = system.global_step == 13

    traces = tiny.Hook(mode="train", on_batch_end=steer)
    return fitted(setting.estimator(tiny.regression(model), epochs=4, traces=traces), initial_epoch=1)


@scenario
def a_row_that_is_not_finite(setting):
    data, model = rows(21), setting.model()
    data["x"][8] = np.nan
    skipping = fitted(setting.estimator(tiny.regression(model, on_nonfinite="skip"), NumpyDataset(data)))
    raising = setting.estimator(tiny.regression(model), NumpyDataset(data), loading={"shuffle": False})
    with pytest.raises(fe.NonFiniteError, match="at step 2"):
        raising.fit(verbose=0)
    return {**skipping, "later weights": tiny.weights(model)}


@scenario
def a_stream_that_runs_out(setting):
    estimator = setting.estimator(tiny.regression(setting.model()), GeneratorDataset(lambda: samples(23), 15))
    return fitted(estimator)


@scenario
def cached_and_fitted_columns(setting):
    columns = numpyop.Columns("x", outputs="x")
    ops = [numpyop.Cache(numpyop.LambdaOp(np.exp, "x", "x"), setting.folder / "cache"), columns]
    estimator = setting.estimator(tiny.regression(setting.model()), pipeline=ops)
    return {**fitted(estimator), "mean": columns.state_dict()["numeric"]["x"]["mean"]}


@scenario
def removed_skipped_and_padded_samples(setting):
    def ragged(at):
        if at == 3:
            raise OSError("unreadable")
        return np.arange(at % 4 + 1)

    ops = [numpyop.RemoveIf(lambda at: at % 7 == 2, False, "id"), numpyop.LambdaOp(ragged, "id", "tokens")]
    witness = Witness(("id", "tokens"))
    estimator = setting.estimator(
        tiny.regression(setting.model()),
        pipeline=[*ops, numpyop.Batch(pad_value=-1)],
        loading={"on_error": "skip"},
        traces=witness,
    )
    estimator.fit(verbose=0)
    return seen(estimator, after=witness.after)


@scenario
def several_data_sets_and_steps_per_call(setting):
    model = setting.model()
    mixed = BatchDataset([NumpyDataset(rows(9)), NumpyDataset(rows(6, 4))], [3, 2])
    estimator = setting.estimator(
        tiny.regression(model),
        {"mixed": mixed, "plain": NumpyDataset(rows(13))},
        batch_size=EpochScheduler({1: 5, 2: 3}),
        traces=[LRScheduler(model, lambda step: 0.1 / step), EMA(model, 0.5)],
        train_steps_per_epoch=6,
        steps_per_execution=3,
        log_steps=4,
    )
    return fitted(estimator)


class Crash(Exception):
    pass


def _resumable(setting, name, crash_at=None, **options):
    def crash(system, data):
        if (system.mode, system.epoch_idx, system.batch_idx) == crash_at:
            raise Crash

    model, crasher = setting.model(), tiny.Hook(on_batch_end=crash)
    crasher.every_worker = True
    wizard = RestoreWizard(setting.folder / name, every_minutes=1e-9)
    traces = [Accuracy("label", "y_pred", mode=None), EMA(model, 0.5), crasher, wizard, *options.pop("traces", ())]
    return setting.estimator(tiny.regression(model, merge_grad=2), traces=traces, **options)


@scenario
def one_workers_checkpoint_goes_on_on_several(setting):
    if not setting.rank:
        with pytest.raises(Crash):
            _resumable(setting, "a", ("train", 1, 4), strategy=None).fit(verbose=0)
    setting.barrier()
    return fitted(_resumable(setting, "a"))


@scenario
def several_workers_checkpoint_goes_on_on_one(setting):
    stop = tiny.Hook(on_batch_end=lambda system, _: setattr(system, "stop_training", system.global_step == 8))
    _resumable(setting, "a", traces=[stop]).fit(verbose=0)
    result = None if setting.rank else fitted(_resumable(setting, "a", strategy=None))
    setting.barrier()
    return result


@scenario
def a_run_that_stopped_early_stays_stopped(setting):
    for _ in range(2):
        result = fitted(_resumable(setting, "a", epochs=5, traces=[EarlyStopping("mse", min_delta=9)]))
    return result


@scenario
def a_second_fit_then_evaluate_and_test(setting):
    model = setting.model()
    report = TestReport(TestCase("exact", lambda mse: mse < 1e-9), setting.folder, resamples=0)
    estimator = setting.estimator(tiny.regression(model), epochs=1, traces=[EMA(model, 0.5), report])
    estimator.fit(verbose=0)
    estimator.fit(verbose=0)
    estimator.evaluate(verbose=0)
    with pytest.raises(fe.CriteriaError, match="exact"):
        estimator.test(verbose=0, strict=True)
    return seen(estimator)


def per_worker(setting):
    """What each worker has for itself."""
    fe.enable_deterministic(setting.rank)  # Each starts from other weights, and would shuffle otherwise.
    loaded, masks, calls, epochs = [], [], [], []
    model = setting.model(setting.rank, norm=True, dropout=0.5)

    class Note(numpyop.NumpyOp):
        def forward(self, data, state):
            loaded.extend([] if state["warmup"] else [int(data)])  # The first worker also loads what it tries.
            return data

    def ask(system, data):
        if setting.framework == "torch":
            model.train()
        masks.append(to_number(model(tiny.as_tensors(setting.framework, ones)[0], **training)))

    ones = {key: rows(8)["x"] for key in "xy"}
    training = {"training": True} if setting.framework == "tf" else {}
    everywhere = tiny.Hook(on_epoch_end=lambda system, _: epochs.append((system.mode, tiny.weights(model))))
    drawing = tiny.Hook(mode="train", on_epoch_begin=ask)
    everywhere.every_worker = drawing.every_worker = True
    traces = [everywhere, drawing, tiny.Hook(on_batch_end=lambda *_: calls.append(1))]
    ops = [Note("id", "id", mode="train"), numpyop.LambdaOp(lambda x, _: x, ("x", "id"), "x")]
    estimator = setting.estimator(tiny.regression(model), NumpyDataset(rows(24)), 1, ops, 12, traces=traces)
    estimator.fit(warmup=False, verbose=2)
    return {"loaded": loaded, "calls": len(calls), "mask": masks[0], "weights in eval": dict(epochs)["eval"]}


def run_all(setting, names):
    """Save what each scenario saw, up to the first that raises."""
    results = {}
    try:
        for name in names:
            results[name] = {**SCENARIOS, "per_worker": per_worker}[name](setting)
            setting.barrier()
    finally:
        (setting.folder / f"{setting.rank}.pickle").write_bytes(pickle.dumps(results))
