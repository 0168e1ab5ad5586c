"""Runs on two torch workers that assert for themselves: refusals, and what one process has no match for."""

import dataclasses
import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from spread_torch import Seen, classifier, estimator, fitted, flat, graph_run, linear, listed_in, sgd, table
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import fe
from fe.dataset import NumpyDataset
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.augmentation import MixUpBatch
from fe.op.tensorop.loss import CrossEntropy, L2Regularization, MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.adapt import EMA
from fe.trace.io import ModelSaver, RestoreWizard

CHECKS = {}
check = listed_in(CHECKS)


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
    refused(run(masked, model_fn=lambda: nn.Linear(4, 3, bias=False).apply(lambda n: n.weight.data.zero_())), "neither")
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
def streams_with_an_unseeded_shuffle_give_each_sample_once(setting):
    rows, rank = [{"id": at, "x": table()["x"][at], "y": at % 3} for at in range(13)], setting.rank

    class Shuffled(IterableDataset):
        def __init__(self, choose):
            self.choose = choose

        def __iter__(self):
            own = self.choose()
            return (own[at] for at in np.random.default_rng().permutation(len(own)))

    for stream in (
        Shuffled(lambda: rows),
        Shuffled(lambda: rows[rank::2]),
        Shuffled(lambda: rows[dist.get_rank() :: 2]),
        DataLoader(Shuffled(lambda: rows[int(os.environ["RANK"]) :: 2]), 7),
    ):
        seen, size = Seen("id"), None if isinstance(stream, DataLoader) else 6
        estimator(setting, classifier(linear()), stream, batch_size=size, epochs=1, traces=seen).fit(verbose=0)
        assert sorted(np.concatenate([batch["id"] for batch in seen.batches])) == list(range(13))


@check
def all_workers_evaluate_the_same_average_of_batch_norms_statistics(setting):
    model, held = fe.build(lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), sgd()), table(8, 1)
    run = estimator(setting, classifier(model), held=held, epochs=1, traces=EMA(model, 0.5))
    (logged,) = run.fit(verbose=0).history["eval"]["loss"].values()
    expected = F.cross_entropy(model.eval()(torch.from_numpy(held["x"])), torch.from_numpy(held["y"]))
    assert logged == pytest.approx(expected.item(), abs=1e-6)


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
    tied = fe.build(lambda: nn.Sequential(other), "sgd", model_name="tied")
    refused(
        estimator(setting, [*classifier(model)[:1], ModelOp(other, "p", "p"), *classifier(tied, "p")]), "shares its"
    )
    renormalizing = fe.build(lambda: nn.Embedding(22, 3, max_norm=0.1), "sgd")
    refused(estimator(setting, classifier(renormalizing, "id")), "writes to its weight 'weight'")
    padded = linear(name="padded")
    zeroing = LambdaOp(lambda loss: [padded.weight.data[:2].zero_(), loss][1], "loss", "after")
    with pytest.raises(fe.GraphError, match="writes to rows of a sharded weight"):
        estimator(setting, [*classifier(padded), zeroing]).fit(verbose=0)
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
