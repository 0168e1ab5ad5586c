"""The scripts of the recorded runs that start once. Each takes a `recording.Run`."""

import functools

import numpy as np
from recording import Jitter, Stop, StopBeforeBatch, Stream, columns, pipeline, regression, rows, samples

import fe
from fe.dataset import BatchDataset, CombinedDataset, ExtendDataset, GeneratorDataset, InterleaveDataset, NumpyDataset
from fe.op import numpyop, tensorop
from fe.op.numpyop import Batch, RemoveIf
from fe.op.numpyop import meta as numpy_meta
from fe.op.numpyop.multivariate import HorizontalFlip, RandomCrop, RandomRotate90, VerticalFlip
from fe.op.numpyop.univariate import ChannelShuffle, CoarseDropout, Reshape
from fe.op.tensorop.loss import CrossEntropy, MeanSquaredError
from fe.op.tensorop.meta import OneOf, Repeat, Sometimes, While
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import EpochScheduler, RepeatScheduler
from fe.trace import Trace
from fe.trace.adapt import EMA, EarlyStopping, Freeze, LRScheduler, ReduceLROnPlateau
from fe.trace.metric import Accuracy, MeanAbsoluteError

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


class Score(Trace):
    """Logs the given value for each epoch, so that no comparison of results hangs on a last digit."""

    def __init__(self, key, values):
        super().__init__(outputs=key, mode="eval")
        self.key, self.values = key, values

    def on_epoch_end(self, data):
        data.write_with_log(self.key, self.values[self.system.epoch_idx - 1])


def mae(**options):
    return MeanAbsoluteError("y", "y_pred", **options)


# Samples


@script
def shuffled(run):
    run.fit(epochs=3, traces=[mae(mode=("train", "eval"))], log_steps=2)


@script
def in_order_without_the_short_batch(run):
    run.fit(pipeline(shuffle=False, ops=[Batch(drop_last=True, mode="train")]))


def _augmented(run, **options):
    def images(size, first):
        pixels = np.random.RandomState(first).randint(0, 256, (size, 5, 5, 3)).astype("u1")
        return NumpyDataset({"id": np.arange(first, first + size), "x": pixels, "y": np.arange(size) % 3})

    ops = [
        numpy_meta.Sometimes(HorizontalFlip(image_in="x", mode="train")),
        numpy_meta.OneOf(VerticalFlip(image_in="x", mode="train"), RandomRotate90(image_in="x", mode="train")),
        numpy_meta.Repeat(ChannelShuffle("x", "x", mode="train"), 2),
        CoarseDropout("x", "x", mode="train", max_holes=2, max_height=2, max_width=2),
        RandomCrop(2, 2, image_in="x"),
        Reshape((12,), "x", "x"),
        numpyop.LambdaOp(lambda x: x.astype("f4") / 256, "x", "x"),
    ]
    model = run.model(sizes=(12, 2, 3))
    network = [ModelOp(model, "x", "logits"), CrossEntropy(("logits", "y"), "ce", from_logits=True)]
    data = fe.Pipeline(images(10, 0), images(6, 100), batch_size=4, ops=ops, **options)
    run.fit(data, [*network, UpdateOp(model, "ce")], traces=[Accuracy("y", "logits")])


SCRIPTS["built_in_random_ops"] = functools.partial(_augmented, num_process=0)
SCRIPTS["built_in_random_ops_sample_by_sample"] = functools.partial(_augmented, num_process=0, whole_batches=False)


@script
def loading_workers(run):
    run.fit(pipeline(num_process=2))


@script
def validation_split(run):
    run.fit(fe.Pipeline(rows(16), batch_size=4, ops=Jitter("x", "x"), validation_split=0.25, num_process=0))


@script
def split_with_a_seed(run):
    train = rows(16)
    run.fit(pipeline(train, train.split(0.25, seed=5)))


@script
def split_under_the_seed_of_the_run(run):
    train = rows(16)
    run.fit(pipeline(train, train.split(0.25)))


@script
def removed_and_replaced(run):
    run.fit(pipeline(ops=[RemoveIf(lambda x: x[0] > 0.25, inputs="x", mode="train")]))


@script
def removed(run):
    run.fit(pipeline(rows(14), ops=[RemoveIf(lambda x: x[0] > 0.25, replacement=False, inputs="x", mode="train")]))


# Kinds of data


@script
def several_data_sets(run):
    train, held_out = {"b": rows(6), "a": rows(7, 50)}, {"a": rows(3, 100), "c": rows(6, 150)}
    data = pipeline(train, held_out, ops=[Jitter("x", "x", ds_id="a")])
    run.fit(data, traces=[mae(), run.witness("only a", ds_id="a")])


@script
def batch_dataset(run):
    run.fit(pipeline(BatchDataset([rows(7), rows(3, 50)], [3, 2])))


@script
def batch_dataset_by_chance(run):
    run.fit(pipeline(BatchDataset([rows(7), rows(5, 50)], 4, probability=[0.7, 0.3])))


@script
def interleaved(run):
    train = InterleaveDataset({"a": rows(16), "b": rows(9, 50)}, pattern=["a", "a", "b"])
    run.fit(pipeline(train, ops=[Jitter("x", "x", ds_id="b")]))


@script
def combined_and_extended(run):
    run.fit(pipeline(ExtendDataset(CombinedDataset([rows(4), rows(3, 50)]), 11)))


@script
def list_of_samples(run):
    run.fit(pipeline(samples(10), columns(6, 100)))


@script
def generator(run):
    run.fit(pipeline(GeneratorDataset((sample for sample in samples(60)), 10)), epochs=3)


@script
def restartable_stream(run):
    run.fit(pipeline(Stream(10), Stream(6, 100)))


@script
def data_loader(run):
    from torch.utils.data import DataLoader

    train, held_out = DataLoader(samples(10), 4, shuffle=True), DataLoader(samples(6, 100), 4)
    run.fit(pipeline(train, held_out, batch_size=None))


# Epochs


@script
def schedulers(run):
    optimizers = EpochScheduler({1: run.optimizer("Adam", 0.02), 3: run.optimizer()})
    scale = EpochScheduler({1: tensorop.LambdaOp(lambda x: x, "x", "h"), 2: tensorop.LambdaOp(lambda x: -x, "x", "h")})
    data = pipeline(
        RepeatScheduler([rows(10), rows(7, 50)]),
        batch_size=EpochScheduler({1: 4, 3: 5}),
        ops=[RepeatScheduler([None, Jitter("x", "x")])],
    )
    traces = [EpochScheduler({2: run.witness("2 and 3"), 4: None}), RepeatScheduler([mae(), None])]
    run.fit(data, [scale, *regression(run.model(optimizer=optimizers), "h")], epochs=4, traces=traces)


@script
def epochs_without_train_or_eval_data(run):
    train, held_out = EpochScheduler({1: rows(6), 2: None, 3: rows(6, 50)}), EpochScheduler({2: rows(6, 100), 4: None})
    run.fit(pipeline(train, held_out), epochs=4)


@script
def steps_that_cycle_the_data(run):
    run.fit(train_steps_per_epoch=6, eval_steps_per_epoch=3)


@script
def steps_that_cut_the_data(run):
    run.fit(pipeline(rows(20)), train_steps_per_epoch=2, eval_steps_per_epoch=1, epochs=3)


@script
def most_steps(run):
    data = pipeline({"long": rows(20), "short": rows(6, 50)})
    run.fit(data, max_train_steps_per_epoch=3, max_eval_steps_per_epoch=1)


@script
def initial_epoch(run):
    model = run.model()
    rate = LRScheduler(model, lambda step: 0.4 / step)
    run.summary = run.estimator(ops=regression(model), epochs=4, traces=[rate]).fit(initial_epoch=2, verbose=0)


@script
def without_warm_up(run):
    run.summary = run.estimator(ops=regression(run.model(noisy=True))).fit(warmup=False, verbose=0)


@script
def second_fit(run):
    run.summary = run.fit(ops=regression(run.model(noisy=True))).fit(verbose=0)


@script
def evaluate_and_test_after_fit(run):
    data = pipeline(test=rows(5, 200), ops=[EpochScheduler({2: Jitter("x", "x")})])
    estimator = run.fit(data, regression(run.model(noisy=True)), traces=[mae()])
    estimator.evaluate(verbose=0)
    run.summary = estimator.test(verbose=0)


@script
def a_test_without_fit(run):
    run.summary = run.estimator(pipeline(test=rows(5, 200)), traces=[mae()]).test(verbose=0)


# Steps


@script
def dropout_and_batch_norm(run):
    run.fit(pipeline(rows(11)), regression(run.model(optimizer=run.optimizer("Adam", 0.02), noisy=True)), epochs=3)


@script
def steps_per_execution(run):
    model = run.model()
    rate = LRScheduler(model, lambda step: 0.2 / (1 + step / 4))
    run.fit(pipeline(rows(26)), regression(model), traces=[rate], steps_per_execution=3, log_steps=5)


@script
def control_ops(run):
    model = run.model()
    ops = [
        tensorop.LambdaOp(lambda x: x, "x", "h"),
        Sometimes(tensorop.LambdaOp(lambda h: -h, "h", "h", mode="train")),
        OneOf(tensorop.LambdaOp(lambda h: h + 0.25, "h", "h"), tensorop.LambdaOp(lambda h: h * 2, "h", "h")),
        While(tensorop.LambdaOp(lambda h: h / 2, "h", "h"), lambda h: fe.backend.reduce_max(h) > 0.5, max_iter=4),
        Repeat(regression(model, "h"), 2),
    ]
    run.fit(ops=ops, epochs=3)


@script
def merged_gradients(run):
    """The 12 steps make 4 whole updates, of which two span the end of an epoch."""
    run.fit(pipeline(rows(16)), regression(run.model(), merge_grad=3, clip_norm=0.5), epochs=3)


@script
def two_models(run):
    first, second = run.model("first"), run.model("second", run.optimizer("Adam", 0.02))
    ops = [ModelOp(first, "x", "h"), ModelOp(second, "h", "y_pred"), MeanSquaredError(("y_pred", "y"), "mse")]
    run.fit(ops=[*ops, UpdateOp(first, "mse"), UpdateOp(second, "mse")])


# Traces


@script
def order_of_traces(run):
    traces = [
        run.witness("last", inputs=("id", "x", "*")),
        run.witness("reader", inputs=("id", "x", "written")),
        run.witness("writer", outputs="written"),
        run.witness("eval", mode="eval"),
    ]
    run.fit(pipeline(rows(4), rows(4, 100)), epochs=1, traces=traces)


@script
def frozen_and_averaged(run):
    model = run.model(noisy=True)
    traces = [Freeze(model, [0, 2], until_epoch=1), EMA(model, 0.5), LRScheduler(model, lambda epoch: 0.1 / epoch)]
    run.fit(pipeline(rows(12)), regression(model), epochs=3, traces=traces)


@script
def plateau_and_early_stopping(run):
    model = run.model()
    traces = [
        Score("error", [3.0, 2.0, 2.5, 2.5, 2.5, 1.0, 1.0]),
        ReduceLROnPlateau(model, "error", patience=1, factor=0.5),
        EarlyStopping("error", patience=3),
    ]
    run.fit(pipeline(rows(6), rows(3, 100), rows(3, 200)), regression(model), 7, traces).test(verbose=0)


def _stopped(run, hook, options=None, **place):
    stop = StopBeforeBatch if hook == "on_batch_begin" else Stop
    run.fit(epochs=3, traces=[stop(hook, **place), mae()], **(options or {}))


SCRIPTS["stop_in_on_begin"] = functools.partial(_stopped, hook="on_begin")
for _mode in ("train", "eval"):
    for _hook in ("on_epoch_begin", "on_batch_begin", "on_batch_end", "on_epoch_end"):
        _place = {"mode": _mode, "epoch_idx": 2, **({"batch_idx": 1} if "batch" in _hook else {})}
        SCRIPTS[f"stop_in_{_mode}_{_hook}"] = functools.partial(_stopped, hook=_hook, **_place)
SCRIPTS["stop_inside_a_call_of_several_steps"] = functools.partial(
    _stopped, hook="on_batch_end", options={"steps_per_execution": 3, "log_steps": 0}, global_step=4
)
