"""The scripts of the recorded runs that start twice: once to be cut short, and once to go on from the checkpoint."""

import functools
import random

import numpy as np
from recording import Stream, pipeline, regression, rows, samples
from run_scripts import Score, mae

import fe
from fe.dataset import BatchDataset, GeneratorDataset
from fe.op.numpyop import RemoveIf
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.meta import Sometimes
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import EpochScheduler
from fe.trace import Trace
from fe.trace.adapt import EarlyStopping, Freeze, LRScheduler
from fe.trace.io import BestModelSaver, CSVLogger, ModelSaver

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


class Tally(Trace):
    """A user's trace whose state is a plain attribute, and which draws from the global generators."""

    def __init__(self, key):
        super().__init__(inputs="mse", outputs=key)
        self.key, self.total = key, 0.0

    def on_batch_end(self, data):
        self.total += float(data["mse"].numpy()) + random.random() + np.random.rand()

    def on_epoch_end(self, data):
        data.write_with_log(self.key, self.total)


def _paused(run, hook, noisy=True, **place):
    model = run.model(optimizer=run.optimizer("Adam", 0.02), noisy=noisy)
    ops = [LambdaOp(lambda x: x, "x", "h"), Sometimes(LambdaOp(lambda h: -h, "h", "h", mode="train"))]
    traces = [
        LRScheduler(model, lambda step: 0.05 / (1 + step / 4)),
        mae(mode=("train", "eval")),
        Tally("tally"),
        Tally("other_tally"),
        *run.pause(hook, epoch_idx=2, **place),
    ]
    run.fit(pipeline(rows(12), rows(10, 100)), [*ops, *regression(model, "h")], 3, traces)


SCRIPTS.update(
    in_training=functools.partial(_paused, hook="on_batch_end", mode="train", batch_idx=1),
    before_a_batch=functools.partial(_paused, hook="on_batch_begin", mode="train", batch_idx=2),
    after_the_last_batch=functools.partial(_paused, hook="on_batch_end", mode="train", batch_idx=3),
    before_evaluation=functools.partial(_paused, hook="on_epoch_end", mode="train"),
    in_evaluation=functools.partial(_paused, hook="on_batch_end", mode="eval", batch_idx=2),
    in_evaluation_without_dropout=functools.partial(
        _paused, hook="on_batch_end", noisy=False, mode="eval", batch_idx=2
    ),
    between_epochs=functools.partial(_paused, hook="on_epoch_end", mode="eval"),
    after_epoch_begin=functools.partial(_paused, hook="on_epoch_begin", mode="train"),
    after_evaluation_begins=functools.partial(_paused, hook="on_epoch_begin", mode="eval"),
)


@script
def in_the_second_data_set(run):
    """Neither split has a seed of its own."""
    train = {"a": rows(12), "b": rows(16, 50)}
    held_out = {ds_id: dataset.split(0.25) for ds_id, dataset in train.items()}
    pause = run.pause("on_batch_end", mode="train", epoch_idx=2, ds_id="b", global_step=10)
    run.fit(pipeline(train, held_out), epochs=3, traces=[mae(mode=("train", "eval")), *pause])


@script
def with_a_validation_split(run):
    data = fe.Pipeline(rows(16), batch_size=4, validation_split=0.25, num_process=0)
    run.fit(data, traces=run.pause("on_batch_end", global_step=2))


@script
def finished_and_extended(run):
    """One saver's best lies before the checkpoint and the other's after it. The patience runs out in epoch 4."""
    model, out = run.model(), run.folder / "out"
    traces = [
        Score("error", [1.0, 3.0, 2.0, 2.0, 2.0, 2.0]),
        Score("accuracy", [0.2, 0.6, 0.7, 0.4, 0.9, 0.9]),
        BestModelSaver(model, out, "error"),
        BestModelSaver(model, out, "accuracy"),
        ModelSaver(model, out, max_to_keep=3),
        EarlyStopping("error", patience=3),
        CSVLogger(out / "log.csv"),
        *run.pause(),
    ]
    run.fit(ops=regression(model), epochs=2 if run.first else 6, traces=traces)


@script
def two_models(run):
    """It pauses with two layers frozen and two of three gradients merged. The models have the same shapes."""
    import torch

    def in_groups(parameters):
        weights = list(parameters)
        return torch.optim.SGD([{"params": weights[:2], "lr": 0.02}, {"params": weights[2:]}], 0.1, momentum=0.5)

    first, second = run.model("first", in_groups), run.model("second", in_groups)
    ops = [
        ModelOp(first, "x", "h"),
        ModelOp(second, "h", "y_pred"),
        MeanSquaredError(("y_pred", "y"), "mse"),
        UpdateOp(first, "mse", merge_grad=3),
        UpdateOp(second, "mse"),
    ]
    freezes = [Freeze(first, 0, until_epoch=2), Freeze(second, 2, until_epoch=3)]
    run.fit(pipeline(rows(12)), ops, 4, [*freezes, *run.pause("on_batch_end", global_step=5)])


@script
def generator(run):
    train = GeneratorDataset(lambda: iter(samples(60)), 10)
    run.fit(pipeline(train), epochs=3, traces=run.pause("on_batch_end", global_step=5))


@script
def restartable_stream(run):
    run.fit(pipeline(Stream(10), Stream(6, 100)), epochs=3, traces=run.pause("on_batch_end", global_step=5))


@script
def batch_dataset(run):
    data = pipeline(BatchDataset([rows(9), rows(3, 50)], [3, 2]))
    run.fit(data, traces=run.pause("on_batch_end", global_step=4))


@script
def in_a_cycle_with_removed_samples(run):
    data = pipeline(ops=[RemoveIf(lambda x: x[0] > 0.25, inputs="x", mode="train")])
    run.fit(data, traces=run.pause("on_batch_end", global_step=8), train_steps_per_epoch=5)


@script
def with_a_scheduled_optimizer(run):
    model = run.model(optimizer=EpochScheduler({1: run.optimizer(), 2: run.optimizer("Adam", 0.02)}))
    run.fit(ops=regression(model), epochs=3, traces=run.pause("on_batch_end", global_step=5))


@script
def with_several_steps_in_a_call(run):
    model = run.model()
    traces = [LRScheduler(model, lambda step: 0.2 / (1 + step / 4)), *run.pause("on_batch_end", global_step=9)]
    run.fit(pipeline(rows(26)), regression(model), traces=traces, steps_per_execution=3, log_steps=0)
