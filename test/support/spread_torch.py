"""Runs on torch whose results must be those of one process on two workers, whether the model is sharded or not."""

import collections
import dataclasses
import json
import os
import pickle
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from spread import Crash
from tiny import Hook
from torch import nn

import fe
from fe.backend import save_model
from fe.op import numpyop
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.loss import CrossEntropy, FocalLoss
from fe.op.tensorop.meta import While
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.adapt import EMA, Freeze, LRScheduler
from fe.trace.io import BestModelSaver, ModelSaver, RestoreWizard, Traceability
from fe.trace.metric import Accuracy

ALIKE, SHARDED = {}, {}
"""Compared with one process; and the same, but sharded too."""


def listed_in(*tables):
    def add(fn):
        def run(setting):
            fe.enable_deterministic(5)
            folder = setting.folder / f"{fn.__name__}-{getattr(setting.strategy, 'shard', None)}"
            return fn(dataclasses.replace(setting, folder=folder))

        for table in tables:
            table[fn.__name__] = run
        return run

    return add


alike, sharded = listed_in(ALIKE), listed_in(ALIKE, SHARDED)


def sgd(rate=0.3):
    return lambda weights: torch.optim.SGD(weights, rate, momentum=0.5)


def linear(inputs=4, outputs=3, name="net"):
    return fe.build(lambda: nn.Linear(inputs, outputs), sgd(), model_name=name)


def table(count=22, seed=0):
    rng = np.random.default_rng(seed)
    return {"x": rng.normal(size=(count, 4)).astype("f4"), "y": rng.integers(0, 3, count), "id": np.arange(count)}


def classifier(model, inputs="x", **update):
    loss = CrossEntropy(("p", "y"), "loss", from_logits=True)
    return [ModelOp(model, inputs, "p"), loss, UpdateOp(model, "loss", **update)]


def estimator(setting, ops, data=None, held=None, pipeline=(), batch_size=8, epochs=2, **options):
    loader = fe.Pipeline(table() if data is None else data, held, held, batch_size, list(pipeline), 0)
    return fe.Estimator(loader, fe.Network(ops), epochs, **{"log_steps": 2, "strategy": setting.strategy, **options})


def flat(state):
    return np.concatenate([value.detach().float().numpy().ravel() for value in state.values()])


def fitted(run, **more):
    run.fit(verbose=0)
    history = {mode: dict(keys) for mode, keys in run.system.summary.history.items()}
    weights = np.concatenate([flat(model.state_dict()) for model in run.network.runtime.models()])
    return {"weights": weights, "history": history, **more}


class Seen(Trace):
    def __init__(self, *keys, mode=None):
        super().__init__(keys, mode=mode)
        self.batches = []

    def on_batch_end(self, data):
        self.batches.append({key: data[key].numpy().copy() for key in self.inputs})


# Models


class Language(nn.Module):
    """Its head shares the embedding, and its blocks are large enough to be sharded one by one."""

    def __init__(self):
        super().__init__()
        self.embed, self.scale = nn.Embedding(11, 16), nn.Parameter(torch.tensor(0.3))
        layers = (nn.TransformerEncoderLayer(16, 2, 2048, 0.0, batch_first=True) for _ in range(2))
        self.blocks, self.head, self.unused = nn.ModuleList(layers), nn.Linear(16, 11, False), nn.Linear(2, 3)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden, mask = self.embed(ids), nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        for block in self.blocks:
            hidden = block(hidden, mask)
        return (self.head(hidden) * self.scale).transpose(1, 2)


def texts(count, seed):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(0, 11, rng.integers(2, 8)) for _ in range(count)]
    return [{"x": row, "y": np.where(rng.random(len(row)) < 0.3, -100, (row + 1) % 11)} for row in rows]


def language_run(setting, *traces, epochs=2, **options):
    model = fe.build(Language, lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-4), model_name="net")
    padding = numpyop.Batch(pad_value={"x": 0, "y": -100})
    traces = [EMA(model, 0.7), LRScheduler(model, lambda step: 2e-3 / step), *(make(model) for make in traces)]
    ops = classifier(model, merge_grad=2, clip_norm=0.5)
    return model, estimator(setting, ops, texts(25, 0), texts(9, 1), [padding], 6, epochs, traces=traces, **options)


@sharded
def a_transformer_with_ignored_labels_clipping_accumulation_and_ema(setting):
    model, run = language_run(
        setting,
        lambda model: Freeze(model, "blocks.0", until_epoch=1),
        lambda model: ModelSaver(model, setting.folder / "each"),
        lambda model: Hook(mode="eval", on_epoch_end=lambda *_: save_model(model, setting.folder, save_optimizer=True)),
        lambda model: BestModelSaver(model, setting.folder / "best", "loss", "max", load_best_final=True),
    )
    found = fitted(run)
    setting.barrier()
    saved = {path.name: torch.load(path) for path in sorted(setting.folder.rglob("*.pt"))}
    moments = {name: flat(state["state"][2]) for name, state in saved.items() if "opt" in name}
    run.test(verbose=0)
    assert type(model) is Language and model.head.weight is model.embed.weight
    tested = run.system.summary.history["test"]["loss"]
    return {
        **found,
        "tested": tested,
        **moments,
        **{f"{n} weights": flat(s) for n, s in saved.items() if "opt" not in n},
    }


@sharded
def a_checkpoint_goes_to_one_process_and_back(setting):
    def leg(strategy, crash_at=None):
        class Crasher(Trace):
            every_worker = True

            def on_batch_begin(self, data):
                if self.system.global_step == crash_at:
                    raise Crash

        fe.enable_deterministic(5)
        wizard = RestoreWizard(setting.folder, every_steps=crash_at and crash_at - 1)
        run = language_run(setting, lambda _: wizard, lambda _: Crasher(mode="train"), epochs=3, strategy=strategy)[1]
        if crash_at is None:
            return fitted(run)
        with pytest.raises(Crash):
            run.fit(verbose=0)

    if setting.strategy is None:
        return leg(None)
    leg(setting.strategy, 4)  # A batch waits in merge_grad, and the average has moved.
    setting.barrier()
    newest = max(setting.folder.glob("fe-checkpoint-*"))
    sizes = [(newest / f"part-0000{rank}.safetensors").stat().st_size for rank in range(2)]
    assert 0.8 < sizes[0] / sizes[1] < 1.25 and {path.suffix for path in newest.iterdir()} == {".json", ".safetensors"}
    setting.barrier()
    if not setting.rank:
        leg(None, 8)
    setting.barrier()
    leg(setting.strategy, 12)
    setting.barrier()
    return leg(setting.strategy)


def killed(setting, kills):
    """Unlike the others, it is run twice on the workers, as torchrun starts them again."""

    def kill(system, data):
        if kills and setting.rank and system.global_step == 8:
            os.kill(os.getpid(), signal.SIGKILL)

    fe.enable_deterministic(5)
    killer, wizard = Hook(mode="train", on_batch_end=kill), RestoreWizard(setting.folder / "killed", every_steps=3)
    killer.every_worker = True
    run = language_run(setting, lambda _: killer, lambda _: wizard)[1]
    return {**fitted(run), "resumes": len(run.system.engine.resumes)}


@sharded
def a_report_and_an_export_hold_the_whole_model(setting):
    model = linear()
    run = estimator(setting, classifier(model), held=table(6, 1), traces=[Traceability(setting.folder / "report")])
    run.fit("run", verbose=0)
    found = None
    if not setting.rank:
        run.export(setting.folder / "model.fe")
        (record,) = (json.loads(path.read_text()) for path in setting.folder.glob("report/record.json"))
        about = record["models"][0] if isinstance(record["models"], list) else record["models"]["net"]
        rows = fe.load(setting.folder / "model.fe").predict({"x": table()["x"]})["p"]
        assert "FSDP" not in str(record) and "DTensor" not in str(record)
        found = {"rows": rows, "parameters": about["parameters"]}
    setting.barrier()
    return found


@sharded
def a_gan(setting):
    maker, judge = linear(4, 4, "maker"), linear(4, 1, "judge")
    ops = [
        ModelOp(maker, "z", "fake"),
        ModelOp(judge, "fake", "of_fake"),
        LambdaOp(lambda fake: F.softplus(-fake).mean(), "of_fake", "maker_loss"),
        UpdateOp(maker, "maker_loss", defer=True),
        ModelOp(judge, "x", "of_real"),
        LambdaOp(
            lambda fake, real: (F.softplus(fake) + F.softplus(-real)).mean(), ("of_fake", "of_real"), "judge_loss"
        ),
        UpdateOp(judge, "judge_loss"),
    ]
    return fitted(estimator(setting, ops, {**table(), "z": table(seed=2)["x"]}))


@sharded
def a_while_with_an_update(setting):
    ops = classifier(linear())
    loop = While([*ops, LambdaOp(lambda n: n + 1, "n", "n")], lambda loss: loss > 1.0, max_iter=3)
    start = [*classifier(ops[0].model)[:2], LambdaOp(lambda loss: loss * 0, "loss", "n")]
    found = fitted(estimator(setting, [*start, loop], monitor_names="n", log_steps=1))
    assert len(set(map(float, found["history"]["train"]["n"].values()))) > 1
    return found


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.rare, self.usual = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x, ids):
        logits = self.usual(x)
        return torch.where((ids == 3)[:, None], self.rare(x), logits) if (ids == 3).any() else logits


@sharded
def weights_that_only_one_worker_reaches_or_none(setting):
    model = fe.build(Experts, lambda weights: torch.optim.AdamW(weights, 0.1, eps=1e-3))
    return fitted(estimator(setting, classifier(model, ("x", "id"))))


@sharded
def a_users_mean_over_tokens_with_none_on_a_worker_and_a_bad_row(setting):
    model, data = linear(), table(24)
    data["kept"], data["x"][17] = np.float32(data["id"] % 8 < 3), np.inf
    loss = LambdaOp(
        lambda p, y, kept: (F.cross_entropy(p, y, reduction="none") * kept).sum() / kept.sum(),
        ("p", "y", "kept"),
        "loss",
    )
    run = estimator(
        setting, [ModelOp(model, "x", "p"), loss, UpdateOp(model, "loss", count="kept", on_nonfinite="skip")]
    )
    run.pipeline = fe.Pipeline(data, batch_size=8, shuffle=False, num_process=0)
    found = fitted(run)
    assert found["history"]["train"]["skipped_updates"] == {3: 1, 6: 2}
    return {"weights": found["weights"]}


@sharded
def traces_that_change_ops_layers_and_weights(setting):
    class Loss(TensorOp):
        def __init__(self):
            super().__init__(("p", "y"), "loss")
            self.beta, self.weights = 0.0, {"ce": 1.0}

        def forward(self, data, state):
            return self.weights["ce"] * F.cross_entropy(*data) + self.beta * data[0].pow(2).mean()

    class Meddler(Trace):
        def on_epoch_begin(self, data):
            loss.weights["ce"] = 1 / self.system.epoch_idx
            model[1].negative_slope = 0.2 * self.system.epoch_idx
            model[2].bias.requires_grad_(self.system.epoch_idx == 1)
            model.optimizer.param_groups[0]["dampening"] = 0.3

        def on_batch_end(self, data):
            loss.beta = 0.05 * self.system.global_step
            model[0].weight.data.clamp_(-0.3, 0.3)
            data.write_with_log("answer", float(model(torch.ones(4)).sum()))

    model, loss = fe.build(lambda: nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(), nn.Linear(4, 3)), sgd()), Loss()
    return fitted(estimator(setting, [ModelOp(model, "x", "p"), loss, UpdateOp(model, "loss")], traces=Meddler()))


@alike
def a_trace_that_first_changes_a_buffer_a_weight_or_the_momentum_late_in_an_epoch(setting):
    class Tempered(nn.Linear):
        def forward(self, x):
            return super().forward(x) / self.temperature * self.gains[0]

    def make():
        net = Tempered(4, 3)
        net.gains = [1.0]
        net.register_buffer("temperature", torch.ones(()))
        return net

    model = fe.build(make, sgd())
    changes = {
        1: lambda: model.register_forward_hook(lambda *_: None),
        9: lambda: model.gains.insert(0, 1.5),
        5: lambda: model.temperature.fill_(2.0),
        13: lambda: model.load_state_dict({name: value / 2 for name, value in model.state_dict().items()}),
        14: lambda: model.optimizer.state.clear(),
    }
    late = Hook(mode="train", on_batch_end=lambda system, _: changes.get(system.global_step, int)())
    return fitted(estimator(setting, classifier(model), table(32), batch_size=4, traces=late))


@alike
def a_trace_that_first_writes_to_a_buffers_data_or_inside_a_layer_late_in_an_epoch(setting):
    class Tempered(nn.Linear):
        def forward(self, x):
            return super().forward(x) / self.temperature * self.gains[0] + self.shifts["all"]

    def make():
        net = Tempered(4, 3)
        net.gains, net.shifts = collections.deque([1.0]), {"all": torch.zeros(3)}
        net.register_buffer("temperature", torch.ones(()))
        return net

    model = fe.build(make, sgd())
    changes = {
        5: lambda: model.temperature.data.fill_(2.0),
        13: lambda: model.gains.insert(0, 1.5),
        21: lambda: model.shifts["all"].add_(torch.arange(3)),
    }
    late = Hook(mode="train", on_batch_end=lambda system, _: changes.get(system.global_step, int)())
    return fitted(estimator(setting, classifier(model), table(32), batch_size=4, epochs=3, traces=late))


@sharded
def an_op_that_assigns_data_and_reads_norms(setting):
    def normalize(loss):
        weight = model.weight.data
        weight[0], weight[2, 1:] = 0.1, torch.arange(3.0) / 9
        weight[weight.abs() < 0.05] = 0
        model.weight.data = model.weight.data / model.weight.norm().item()
        return loss

    model = linear()
    return fitted(estimator(setting, [*classifier(model), LambdaOp(normalize, "loss", "after")], epochs=1))


@sharded
def a_trace_on_every_worker_that_assigns_data_and_reads_norms(setting):
    def normalize(system, data):
        model.weight.data = model.weight.data / model.weight.norm().item()

    model, trace = linear(), Hook(mode="train", on_batch_end=normalize)
    trace.every_worker = True
    return fitted(estimator(setting, classifier(model), epochs=1, traces=trace))


@sharded
def a_trace_that_copies_and_pickles_the_model(setting):
    class Averaging(Trace):
        def on_epoch_end(self, data):
            if self.system.epoch_idx == 1:
                self.first = torch.optim.swa_utils.AveragedModel(model).module
            else:
                twin = pickle.loads(pickle.dumps(model))
                momentum = twin.optimizer.state[twin.weight]["momentum_buffer"]
                model.weight.data.copy_((twin.weight + self.first.weight + momentum) / 2)

    model = linear()
    return fitted(estimator(setting, classifier(model), table(8), traces=Averaging(mode="train")))


class Layerwise(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.add_(weight.grad, alpha=-0.1 * weight.norm().item() / weight.grad.norm().item())


@sharded
def optimizers_that_take_norms_of_whole_weights_or_start_with_a_state(setting):
    kinds = {"a": Layerwise, "b": torch.optim.Adafactor, "c": torch.optim.Adagrad}
    one, two, three = (fe.build(lambda: nn.Linear(4, 4), kind, model_name=name) for name, kind in kinds.items())
    ops = [ModelOp(one, "x", "x"), ModelOp(two, "x", "x"), *classifier(three)]
    ops += [UpdateOp(one, "loss"), UpdateOp(two, "loss")]
    return fitted(estimator(setting, ops, epochs=1, traces=RestoreWizard(setting.folder)))


# Batches and losses


@sharded
def a_summed_distance_from_a_teacher_that_starts_at_zero(setting):
    model, teacher = linear(), linear(name="teacher")
    teacher.load_state_dict(model.state_dict())
    teacher.requires_grad_(False)
    ops = [
        ModelOp(teacher, "x", "q"),
        ModelOp(model, "x", "p"),
        LambdaOp(lambda p, q, x: ((p - q) * x[:, :3]).sum() / 8, ("p", "q", "x"), "loss"),
        UpdateOp(model, "loss"),
    ]
    return fitted(estimator(setting, ops, epochs=1))


@alike
def time_major_and_flattened_batches(setting):
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(16, 8, 4)).astype("f4"), "y": rng.integers(0, 3, (16, 8))}
    model, seen = fe.build(lambda: nn.GRU(4, 3), sgd()), Seen("x", "steps", "p", "y", "right")
    collate = numpyop.Batch(collate_fn=lambda rows: {key: np.stack([row[key] for row in rows], 1) for key in "xy"})
    ops = [
        ModelOp(model, "x", ("steps", "last")),
        LambdaOp(lambda p, y: (p.transpose(0, 1).reshape(-1, 3), y.T.reshape(-1)), ("steps", "y"), ("p", "y")),
        LambdaOp(lambda p, y: (p.argmax(1) == y).sum(), ("p", "y"), "right"),
        LambdaOp(F.cross_entropy, ("p", "y"), "loss"),
        UpdateOp(model, "loss"),
    ]
    return fitted(estimator(setting, ops, data, pipeline=[collate], traces=seen), batches=seen.batches)


@alike
def a_transpose_after_the_batch_op(setting):
    model, seen = linear(), Seen("x", "p")
    pipeline = [numpyop.Batch(), numpyop.LambdaOp(np.transpose, "x", "x")]
    ops = [LambdaOp(torch.t, "x", "rows"), *classifier(model, "rows")]
    return fitted(estimator(setting, ops, table(24), pipeline=pipeline, traces=seen), batches=seen.batches)


def graphs(rows):
    starts = np.cumsum([0, *(len(row["x"]) for row in rows)])
    edges = np.concatenate([row["edges"] + start for row, start in zip(rows, starts, strict=False)], 1)
    owner = np.repeat(np.arange(len(rows)), np.diff(starts))
    return {"x": np.concatenate([r["x"] for r in rows]), "edges": edges, "owner": owner, "y": [r["y"] for r in rows]}


class Graphs(nn.Linear):
    def forward(self, x, edges, owner):
        x = super().forward(x.index_add(0, edges[1], x[edges[0]]))
        return x.new_zeros(int(owner.max()) + 1, 3).index_add(0, owner, x)


def graph_run(setting, *read):
    rng = np.random.default_rng(0)
    data = [{"x": table(n, n)["x"], "edges": rng.integers(0, n, (2, n)), "y": n % 3} for n in rng.integers(2, 7, 20)]
    ops = classifier(fe.build(lambda: Graphs(4, 3), sgd(0.02)), ("x", "edges", "owner"))
    traces = [Seen(*read), Accuracy("y", "p")]
    return estimator(setting, ops, data, data, [numpyop.Batch(collate_fn=graphs)], 5, traces=traces), traces[0]


@alike
def graph_batches(setting):
    run, seen = graph_run(setting, "x", "p")
    return fitted(run, batches=seen.batches)


@alike
def buckets_and_padding_without_a_mask(setting):
    class Bag(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).mean(1)

    data, seen = [{"x": row["x"], "y": row["x"][0] % 3} for row in texts(41, 0)], Seen("x")
    pipeline = [numpyop.RemoveIf(lambda x: x[0] == 4, inputs="x"), numpyop.Batch(pad_value=0, bucket_by="x")]
    ops = classifier(fe.build(lambda: Bag(11, 3), sgd()))
    return fitted(estimator(setting, ops, data, data, pipeline, traces=seen), batches=seen.batches)


@alike
def sums_stay_sums(setting):
    one, two, three = (linear(4, 1, name) for name in "abc")
    data = {**table(), "y": np.float32(table()["y"][:, None] > 0)}
    ops = [
        *(ModelOp(model, "x", model.model_name) for model in (one, two, three)),
        FocalLoss(("a", "y"), "focal", sample_reduction="sum", from_logits=True),
        LambdaOp(lambda p, y: (p - y).square().sum() / 40, ("b", "y"), "summed"),
        FocalLoss(("c", "y"), "total", sample_reduction="sum", from_logits=True),
        LambdaOp(lambda total, y: total / len(y), ("total", "y"), "averaged"),
        *(UpdateOp(*pair) for pair in ((one, "focal"), (two, "summed"), (three, "averaged"))),
    ]
    return fitted(estimator(setting, ops, data, data))


@alike
def a_trace_that_calls_collectives(setting):
    from torchmetrics.classification import MulticlassAccuracy

    class Score(Trace):
        metric = MulticlassAccuracy(3)

        def on_batch_end(self, data):
            self.metric.update(data["p"], data["y"])

        def on_epoch_end(self, data):
            data.write_with_log("score", float(self.metric.compute()))
            self.metric.reset()

    return fitted(estimator(setting, classifier(linear()), held=table(9, 1), traces=Score(("p", "y"), "score", "eval")))


def stored_run(setting, epochs):
    """The run of `test/stored/checkpoints/format_2_in_parts`, which two sharded workers left after one epoch."""
    fe.enable_deterministic(5)
    model = linear()
    traces = [EMA(model, 0.5), RestoreWizard(setting.folder, keep=1)]
    return estimator(setting, classifier(model), epochs=epochs, traces=traces)
