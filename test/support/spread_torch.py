"""Runs on torch whose results must be those of one process on two workers, whether the model is sharded or not."""

import dataclasses
import json
import os
import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from spread import Crash
from tiny import Hook
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import fe
from fe.backend import save_model
from fe.dataset import NumpyDataset
from fe.op import numpyop
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.augmentation import MixUpBatch
from fe.op.tensorop.loss import CrossEntropy, FocalLoss, L2Regularization, MeanSquaredError
from fe.op.tensorop.meta import While
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.adapt import EMA, Freeze, LRScheduler
from fe.trace.io import BestModelSaver, ModelSaver, RestoreWizard, Traceability
from fe.trace.metric import Accuracy

ALIKE, SHARDED, CHECKS = {}, {}, {}
"""Compared with one process; the same, and sharded too; and those that assert for themselves, on the workers."""


def _listed_in(*tables):
    def add(fn):
        def run(setting):
            fe.enable_deterministic(5)
            folder = setting.folder / f"{fn.__name__}-{getattr(setting.strategy, 'shard', None)}"
            return fn(dataclasses.replace(setting, folder=folder))

        for table in tables:
            table[fn.__name__] = run
        return run

    return add


alike, sharded, check = _listed_in(ALIKE), _listed_in(ALIKE, SHARDED), _listed_in(CHECKS)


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


# Batches and losses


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


# What the workers check for themselves


def refused(run, match, kind=fe.GraphError):
    with pytest.raises(kind, match=match):
        run.fit(verbose=0)
    assert not run.system.global_step


@check
def losses_that_are_neither_mean_nor_sum_are_refused(setting):
    def run(*middle, model_fn=lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()), **update):
        model = fe.build(model_fn, sgd(0.01))
        return estimator(setting, [ModelOp(model, "x", "p"), *middle, UpdateOp(model, "loss", **update)], table(32))

    def pairs(**options):
        return LambdaOp(lambda p: (p @ p.T, torch.eye(len(p))), "p", ("p", "y"), **options)

    noise = LambdaOp(lambda p: p + torch.randn_like(p), "p", "p")
    entropy, squares = CrossEntropy(("p", "y"), "loss", from_logits=True), MeanSquaredError(("p", "p2"), "mse")
    masked = LambdaOp(lambda p, y: F.cross_entropy(p, y, ignore_index=0), ("p", "y"), "loss")
    refused(run(masked), "neither a mean over samples nor a sum.*count=")
    refused(run(noise, masked), "neither")
    refused(run(pairs(), entropy), "local=True")
    refused(run(noise, pairs(), entropy), "local=True")
    refused(run(LambdaOp(torch.zeros_like, "p", "p2"), squares, LambdaOp(torch.sqrt, "mse", "loss")), "neither")
    for accepted in (
        run(pairs(local=True), entropy),
        run(masked, count="samples"),
        run(noise, LambdaOp(F.cross_entropy, ("p", "y"), "loss")),
        run(LambdaOp(lambda y: F.one_hot(y, 3), "y", "y"), MixUpBatch(("p", "y"), ("p", "y")), entropy),
    ):
        accepted.fit(verbose=0)
    summing = run(noise, LambdaOp(lambda p: (p.sin() / 100 + 1).sum(), "p", "loss"))
    assert summing.fit(verbose=0).history["train"]["loss"][1] == pytest.approx(8 * 3, abs=0.24)


@check
def what_cannot_be_joined_or_cut_is_refused(setting):
    refused(graph_run(setting, "edges")[0], "whole batch's 'edges'")
    rows = [{"x": np.ones((6, 4), "f4"), "y": 0}] * 16
    loader = DataLoader(rows, 8, collate_fn=lambda rows: {"x": torch.ones(6, len(rows), 4), "y": torch.zeros(8).long()})
    ops = [LambdaOp(lambda x: x.mean(0), "x", "x"), *classifier(linear())]
    refused(estimator(setting, ops, loader, batch_size=None), "differ in length", fe.DataError)


@check
def workers_that_differ_are_refused(setting):
    ops, loader = classifier(linear()), DataLoader(NumpyDataset(table(seed=setting.rank)), 4)
    refused(estimator(setting, ops, table(seed=setting.rank)), "column 'x' of train data", fe.DataError)
    refused(estimator(setting, ops, table(22 + setting.rank)), "22 on worker 0, 23 on worker 1", fe.DataError)
    refused(estimator(setting, classifier(linear(), clip_norm=1 + setting.rank)), "clip_norm")
    refused(estimator(setting, ops, traces=[Seen("x")][setting.rank :]), "same traces")
    refused(estimator(setting, ops, loader, batch_size=None), "differ", fe.DataError)
    wrapped = fe.build(lambda: nn.parallel.DistributedDataParallel(nn.Linear(4, 3)), "sgd")
    refused(estimator(setting, classifier(wrapped)), "wrapped in DistributedDataParallel")


@check
def random_samples_in_a_folder_of_each_node_are_no_difference(setting):
    class Files:
        def __init__(self, root):
            self.root, self.paths = root, sorted(root.iterdir())

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, at):
            return {"x": np.load(self.paths[at]) + np.float32(np.random.default_rng().random()), "y": at % 3}

    (root := setting.folder / f"node{setting.rank}").mkdir(parents=True)
    for at, row in enumerate(table(8)["x"]):
        np.save(root / f"{at}.npy", row)
    run = estimator(
        setting, classifier(linear()), Files(root), traces=[Seen("x"), RestoreWizard(root.parent / f"c{setting.rank}")]
    )
    run.fit(verbose=0)
    assert run.system.global_step == 2
    assert setting.rank or not list(setting.folder.glob("c0/*/part-*"))


@check
def streams_that_shard_themselves_are_read_in_full_and_resumed(setting):
    rows = [{"id": at, "x": table()["x"][at], "y": at % 3} for at in range(21)]

    class Strided(IterableDataset):
        def __iter__(self):
            return iter(rows[dist.get_rank() :: dist.get_world_size()])

    class Halves(IterableDataset):
        def __init__(self):
            self.own = rows[:4] if setting.rank else rows[4:]

        def __iter__(self):
            return iter(self.own)

    def sampled():
        return DataLoader(rows, 4, sampler=DistributedSampler(rows))

    for number, make in enumerate((Strided, Halves, sampled)):

        def run(folder, stop_at=None, make=make):
            class Stop(Seen):
                def on_batch_end(self, data):
                    super().on_batch_end(data)
                    self.system.stop_training = (self.system.mode, self.system.global_step) == ("train", stop_at)

            fe.enable_deterministic(1)
            seen, size = Stop("id"), None if make is sampled else 6
            traces = [seen, RestoreWizard(setting.folder / folder)]
            found = fitted(estimator(setting, classifier(linear()), make(), make(), batch_size=size, traces=traces))
            return found["weights"], np.concatenate([batch["id"] for batch in seen.batches])

        weights, ids = run(f"whole{number}")
        assert [sorted(part) for part in ids.reshape(4, 21).tolist()] == [list(range(21))] * 4
        run(f"broken{number}", stop_at=2)
        for found, expected in zip(run(f"broken{number}"), (weights, ids), strict=True):
            np.testing.assert_array_equal(found, expected)


@check
def a_short_last_batch_goes_to_fewer_workers_and_the_generators_end_in_step(setting):
    model = fe.build(lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()), "sgd")
    seen = Seen("id")
    estimator(setting, classifier(model), table(19), epochs=1, traces=seen).fit(verbose=0)
    assert sorted(np.concatenate([batch["id"] for batch in seen.batches])) == list(range(19))
    draws = [None, None]
    dist.all_gather_object(draws, [random.random(), np.random.random(), float(torch.rand(()))])
    assert draws[0] == draws[1]


@check
def every_worker_may_call_a_collective_and_drift_is_an_error(setting):
    class Total(Trace):
        every_worker, totals = True, []

        def on_batch_end(self, data):
            dist.all_reduce(total := torch.ones(()))
            self.totals.append(int(total))
            model.bias.data += 0.01 * setting.rank

    model = linear()
    with pytest.raises(fe.GraphError, match="drifted apart by step 3: 'bias' differs between workers 0 and 1"):
        estimator(setting, classifier(model), traces=Total()).fit(verbose=0)
    assert Total.totals == [2, 2, 2]


@check
def what_sharding_cannot_do_is_refused(setting):
    setting = dataclasses.replace(setting, strategy=fe.distribute.Torchrun(shard=True))
    model, other = linear(), linear(3, 3, "other")
    penalized = [*classifier(model)[:2], L2Regularization("loss", "loss", model), UpdateOp(model, "loss")]
    refused(estimator(setting, penalized), "L2Regularization.*weight_decay")
    later = [*classifier(model), *classifier(other, "p")]
    refused(estimator(setting, later), "defer=True")
    refused(estimator(setting, classifier(fe.build(lambda: nn.Linear(4, 3), torch.optim.LBFGS))), "closure")
    before = fitted(estimator(setting, classifier(model)))["weights"]  # A refusal leaves the model fit for use.
    assert type(model) is nn.Linear and np.isfinite(before).all()


@check
def a_worker_holds_half_of_a_sharded_model_and_one_that_the_script_has_sharded_trains(setting):
    from torch.distributed.fsdp import fully_shard

    class Held(Trace):
        every_worker = True

        def on_epoch_end(self, data):
            tensors = [*model.parameters(), *(v for state in model.optimizer.state.values() for v in state.values())]
            self.bytes = sum(getattr(t, "to_local", t.detach)().untyped_storage().nbytes() for t in tensors)

    found = []
    for shard, wrap in ((False, lambda net: net), (True, lambda net: net), (False, fully_shard)):
        fe.enable_deterministic(0)
        model, held = fe.build(lambda w=wrap: w(nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 4))), sgd(0.01)), Held()
        folder = setting.folder / str(len(found))
        traces = [held, RestoreWizard(folder / "state"), ModelSaver(model, folder)]
        run = estimator(setting, classifier(model), traces=traces, strategy=fe.distribute.Torchrun(shard=shard))
        run.fit(verbose=0)
        found.append((held.bytes, flat(torch.load(max(folder.glob("*.pt"))))))
        setting.barrier()
    for size, weights in found[1:]:
        assert size == found[0][0] / 2
        np.testing.assert_allclose(weights, found[0][1], atol=1e-6)
    np.testing.assert_array_equal(model[0].weight.full_tensor().detach().ravel(), weights[:256])
    run.export(setting.folder / f"{setting.rank}.fe")
    exported = fe.load(setting.folder / f"{setting.rank}.fe").predict({"x": table()["x"]})["p"]
    np.testing.assert_allclose(exported, model(torch.from_numpy(table()["x"])).detach(), atol=1e-6)


def stored_run(setting, epochs):
    """The run of `test/stored/checkpoints/format_2_in_parts`, which two sharded workers left after one epoch."""
    fe.enable_deterministic(5)
    model = linear()
    traces = [EMA(model, 0.5), RestoreWizard(setting.folder, keep=1)]
    return estimator(setting, classifier(model), epochs=epochs, traces=traces)
