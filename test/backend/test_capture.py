"""`Network(compile=True)` on torch gives what the plain path gives, and freezes nothing unseen.

Here the captured graphs run as they are, since compiling takes seconds each. `test_inductor.py` compiles some.
"""

import array
import contextvars
import ctypes
import functools
import logging
import math
import random
import time
import types
import warnings

import numpy as np
import pytest
import tiny
import torch
from resumable import StopAt
from torch import nn
from torch.utils.checkpoint import checkpoint

import fe
from fe._core.seeds import set_seed
from fe.backend import get_lr, reduce_max, set_lr
from fe.backend._torch.capture import inductor, program
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.augmentation import MixUpBatch
from fe.op.tensorop.gradient import GradientOp, Watch
from fe.op.tensorop.loss import CrossEntropy, L2Regularization, MeanSquaredError, SuperLoss
from fe.op.tensorop.meta import OneOf, Repeat, Sometimes, While
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import EMA, LRScheduler
from fe.trace.io import RestoreWizard

pytestmark = pytest.mark.needs_real_device
SCALE = 1.0
FACTOR = contextvars.ContextVar("factor", default=1.0)


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    """The programs that have been captured."""
    made, make = [], program.Program
    monkeypatch.setattr(inductor, "FEWEST_CALLS", math.inf)
    monkeypatch.setattr("fe.backend._torch.capture.check_compiler", lambda: None)
    monkeypatch.setattr(program, "Program", lambda *args: made.append(make(*args)) or made[-1])
    return made


def fit(make, compile, rows=None, epochs=1, **options):
    """`make` gives models, ops and traces. Returns the weights and the losses, and what was not compiled."""
    set_seed(3)
    torch.manual_seed(3)
    models, ops, *traces = make()
    rows, losses = rows or tiny.batches(6), []
    pipeline = fe.Pipeline(tiny.dataset(rows), batch_size=options.pop("batch_size", 4), num_process=0, shuffle=False)
    network = fe.Network(ops, compile=compile)
    traces += [*options.pop("traces", ()), tiny.Hook("loss", on_batch_end=lambda _, d: losses.append(float(d["loss"])))]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fe.Estimator(pipeline, network, epochs, traces=traces, log_steps=0, **options).fit(verbose=0)
    lines = "\n".join(line for plan in network.runtime.cache for line in plan.interruptions())
    assert ("is not one graph" in lines) == any("not compiled as one graph" in str(w.message) for w in caught)
    weights = np.concatenate(list(map(tiny.weights, models if isinstance(models, list) else [models])))
    return types.SimpleNamespace(weights=weights, losses=losses, uncompiled=lines, ops=ops)


def both(make, atol=2e-6, **options):
    """The compiled run, which has matched the plain one."""
    plain, compiled = fit(make, False, **options), fit(make, True, **options)
    np.testing.assert_allclose(compiled.weights, plain.weights, atol=atol)
    np.testing.assert_allclose(compiled.losses, plain.losses, atol=atol * 5)
    assert np.isfinite(compiled.weights).all()
    return compiled


def regression(model, *between, **update):
    loss = MeanSquaredError(("p", "y"), "loss")
    return [ModelOp(model, "x", "p"), *between, loss, UpdateOp(model, "loss", **update)]


def adam(kind=torch.optim.Adam, **options):
    return lambda weights: kind(weights, 0.01, eps=1e-4, **options)


def two_groups(weights):
    return torch.optim.AdamW(
        [{"params": weights[:2], "weight_decay": 0}, {"params": weights[2:], "lr": 0.03}], eps=1e-4
    )


def spoilt(*steps):
    rows = tiny.batches(6)
    for step in steps:
        rows[step]["x"][0, 0] = np.nan
    return rows


@pytest.mark.parametrize(
    ("optimizer", "update", "between"),
    [
        (adam(weight_decay=0.1, amsgrad=True), {"clip_norm": 0.3, "clip_value": 0.2, "log_norm": "norm"}, ""),
        (two_groups, {"merge_grad": 4}, "UpdateOp (network op 3) makes a decision"),
        (lambda w: torch.optim.SGD(w, 0.01, 0.9, weight_decay=0.1, nesterov=True, maximize=True), {}, ""),
        ("rmsprop", {}, "RMSprop of model 'net' steps between two graphs: only SGD, Adam and AdamW are compiled"),
    ],
    ids=["clipped Adam", "merged AdamW", "SGD", "RMSprop"],
)
def test_updates_match_and_skip_the_same_batches(optimizer, update, between, captures):
    def make():
        model = tiny.mlp("torch", optimizer=optimizer, norm=True, dropout=0.2, name="net")
        return model, regression(model, on_nonfinite="skip", **update), LRScheduler(model, lambda step: 0.02 / step)

    run = both(make, rows=spoilt(0, 2), epochs=2, atol=1e-5)
    assert (run.uncompiled, run.ops[-1].skipped, len(captures)) == (between, 4, 1)


def test_several_steps_in_a_call_match_single_ones_with_their_rates_and_average(captures):
    def make():
        model = tiny.mlp("torch", optimizer=adam(), dropout=0.2)
        return model, regression(model), LRScheduler(model, lambda step: 0.02 / step), EMA(model)

    several = both(make, steps_per_execution=4, batch_size=5, epochs=2)
    assert (several.uncompiled, len(captures)) == ("", 2)  # One is for the short batch.
    assert np.array_equal(several.weights, fit(make, True, batch_size=5, epochs=2).weights)


@pytest.mark.parametrize("kept_in", [float, torch.tensor])
def test_an_op_that_reads_the_rate_gets_that_of_its_own_step_in_a_call(kept_in):
    def make():
        model = tiny.mlp("torch", optimizer=lambda weights: torch.optim.SGD(weights, kept_in(0.1)))
        group = model.current_optimizer.param_groups[0]
        weigh = LambdaOp(lambda p: p * (1 + group["lr"]), "p", "p")
        return model, regression(model, weigh), LRScheduler(model, lambda step: 0.2 / step)

    assert "is set between the steps, as an op reads it" in both(make, steps_per_execution=3, epochs=2).uncompiled


def test_a_rate_that_follows_the_updates_waits_for_each_step_of_a_call():
    def make():
        model = tiny.mlp("torch")
        return model, regression(model, on_nonfinite="skip"), LRScheduler(model, lambda update: 0.2 / update)

    run = both(make, rows=spoilt(2), steps_per_execution=4)
    assert run.uncompiled.endswith("is set between the steps, as it follows the count of updates")


@pytest.mark.parametrize(("name", "compile"), [("global_step", True), ("batch_idx", False)])
def test_an_op_that_reads_the_step_is_refused_in_a_call_of_several(name, compile):
    def make():
        model, trace = tiny.mlp("torch"), tiny.Hook()
        return model, regression(model, LambdaOp(lambda p: p * getattr(trace.system, name), "p", "p")), trace

    with pytest.raises(fe.GraphError, match=f"reads system.{name}"):
        fit(make, compile, steps_per_execution=4)


def test_a_step_that_is_not_finite_raises_and_changes_nothing():
    model = tiny.mlp("torch", optimizer="adam")
    network, (good, bad) = fe.Network(regression(model), compile=True), spoilt(1)[:2]
    network.transform(good, "train")
    before = tiny.weights(model)
    with pytest.raises(fe.NonFiniteError, match="'loss' or its gradient"):
        network.transform(bad, "train")
    assert np.array_equal(tiny.weights(model), before)
    network.transform(good, "train")


def test_a_wrong_label_raises_and_changes_nothing():
    model = tiny.mlp("torch")
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    before = tiny.weights(model)
    with pytest.raises(fe.DataError, match="has 3 classes"):
        fe.Network(ops, compile=True).transform({"x": np.ones((2, 3), "f4"), "y": np.array([0, 3])}, "train")
    assert np.array_equal(tiny.weights(model), before)


def gan():
    maker, judge = tiny.mlp("torch", optimizer=adam()), tiny.mlp("torch", (3, 4, 1), 1, adam(), norm=True)
    return [maker, judge], [
        ModelOp(maker, "x", "fake"),
        ModelOp(judge, "y", "on_real"),
        ModelOp(judge, "fake", "on_fake", trainable=False),
        LambdaOp(lambda real, fake: (fake - real).tanh().mean(), ("on_real", "on_fake"), "judged"),
        UpdateOp(judge, "judged"),
        LambdaOp(lambda fake: -fake.mean(), "on_fake", "loss"),
        UpdateOp(maker, "loss"),
    ]


def penalty():
    model = tiny.mlp("torch")
    ops = [Watch("x"), ModelOp(model, "x", "out"), GradientOp("out", "p", "x")]
    return model, ops + regression(model)[1:]


def counted_loops():
    model = tiny.mlp("torch", optimizer=adam())
    return model, [Repeat(regression(model, Repeat(ModelOp(model, "p", "p"), 2)), 2)]


def built_in_state():
    model = tiny.mlp("torch")
    loss = SuperLoss(MeanSquaredError(("p", "y"), "mse"))
    ops = [MixUpBatch(("x", "y"), ("x", "y")), ModelOp(model, "x", "p"), loss, L2Regularization("mse", "loss", model)]
    return model, [*ops, UpdateOp(model, "loss")]


def half():
    model = tiny.mlp("torch", mixed_precision="float16")
    return model, regression(model)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -SCALE * gradient


def in_place():
    def mix(p):
        p = Reversed.apply(p) + torch.tensor([1.0, 2.0, 3.0])
        first = p[:, :1] + p.sum(1).unsqueeze_(1) / 9, p[:, :1]
        if p.sum() > 24:  # The view lives on in the next graph.
            p.mul_(0.5)
        return p + sum(first)

    model = tiny.mlp("torch", optimizer=tiny.sgd("torch", 0.01))
    return model, regression(model, LambdaOp(mix, "p", "p"))


def predicate():
    model = tiny.mlp("torch", optimizer=adam())
    body = [ModelOp(model, "p", "p"), LambdaOp(lambda p: p * 0.7, "p", "p")]
    return model, regression(model, While(body, lambda p: reduce_max(p) > 0.35, 3))


def choices():
    model, other = tiny.mlp("torch"), tiny.mlp("torch", seed=1, optimizer=adam())
    one_of = OneOf(LambdaOp(torch.sin, "p", "p"), LambdaOp(torch.cos, "p", "p"))
    return [model, other], [*regression(model, Sometimes(ModelOp(other, "p", "p")), one_of), UpdateOp(other, "loss")]


def classes():
    """Of samples, one-hot, and of two tokens."""
    model = tiny.mlp("torch")
    return model, [
        ModelOp(model, "x", "p"),
        LambdaOp(lambda y: (y.argmax(1), y.softmax(1)), "y", ("class", "hot")),
        LambdaOp(lambda *pair: [torch.stack([x, x], 1) for x in pair], ("p", "class"), ("tokens", "classes")),
        *(CrossEntropy(keys, f"ce {keys[1]}", from_logits=True) for keys in (("p", "class"), ("p", "hot"))),
        CrossEntropy(("tokens", "classes"), "loss", from_logits=True),
        UpdateOp(model, "loss"),
    ]


def rolled(p):
    """`roll` keeps images channels-last, and its stand-in does not."""
    return (p[:, None, None] * torch.arange(4.0).view(2, 2, 1)).permute(0, 3, 1, 2).roll(1, 0)


def permuted():
    model = tiny.mlp("torch")
    return model, regression(model, LambdaOp(lambda p: rolled(p).flatten(1)[:, 1:4], "p", "p"))


def recurrent():
    class Reader(nn.GRU):
        def forward(self, x):
            return super().forward(x[:, :, None])[0][:, -1]

    model = fe.build(lambda: Reader(1, 3, batch_first=True), "sgd")
    return model, regression(model)


@pytest.mark.parametrize("make", [gan, penalty, counted_loops, built_in_state, half, classes, permuted, recurrent])
def test_a_step_is_one_graph_and_a_short_batch_another(make, captures):
    assert both(make, batch_size=10, epochs=2).uncompiled == ""
    assert [len(list(made.first.walk())) for made in captures] == [1, 1]


LOOKUPS = {
    "embedding": lambda p, at: nn.functional.embedding(at, p.T).T,
    "gather": lambda p, at: p.gather(1, at[:, None]),
    "index": lambda p, at: p[torch.arange(4), at][:, None],
    "index_put": lambda p, at: p.index_put((torch.arange(4), at), p.mean()),
    "nll_loss_forward": lambda p, at: nn.functional.cross_entropy(p, at),
    "index_select": lambda p, at: nn.functional.one_hot(at, 3),
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("index", [-100, -4, -3, -1, 2, 3])
def test_an_index_is_refused_where_the_plain_path_refuses_it(name, index):
    def run(compile):
        look_up = LambdaOp(LOOKUPS[name], ("x", "at"), "found")
        batch = {"x": np.arange(12, dtype="f4").reshape(4, 3), "at": np.array([0, 1, index, 0])}
        return fe.Network(look_up, framework="torch", compile=compile).transform(batch, "eval")["found"].tolist()

    try:
        expected = run(False)
    except (IndexError, RuntimeError):
        with pytest.raises(IndexError, match=f"{name} got the index {index}, but takes (0|-3) to 2"):
            run(True)
    else:
        assert run(True) == expected


@pytest.mark.parametrize(("make", "op"), [(in_place, "LambdaOp"), (predicate, "While"), (choices, "Sometimes")])
def test_decisions_are_made_between_graphs(make, op, captures):
    assert both(make, epochs=2).uncompiled.startswith(f"{op} (network op 2) makes a decision")
    (made,) = captures
    ends = [segment for segment in made.first.walk() if not segment.following]
    assert sum(segment.graph.run != segment.graph._run_first for segment in ends) > 1


def test_a_graph_gets_its_tensors_with_the_strides_that_it_was_made_for(monkeypatch):
    def checking(graph, tensors, run=inductor.CompiledGraph._run_as_it_is):
        assert [tensor.stride() for tensor in tensors] == [layout.strides for layout in graph._layouts]
        return run(graph, tensors)

    def make():
        model = tiny.mlp("torch")
        ops = LambdaOp(rolled, "p", "p"), Sometimes(LambdaOp(torch.sin, "p", "p"))
        return model, regression(model, *ops, LambdaOp(lambda p: p.mean((2, 3)), "p", "p"))

    monkeypatch.setattr(inductor.CompiledGraph, "_run_as_it_is", checking)
    both(make)


def test_a_target_that_is_no_probability_is_refused():
    loss = LambdaOp(nn.functional.binary_cross_entropy, ("p", "y"), "loss")
    network = fe.Network(loss, framework="torch", compile=True)
    assert network.transform({"p": np.float32([0.5]), "y": np.float32([1])}, "eval")["loss"] == np.float32(np.log(2))
    with pytest.raises(ValueError, match=r"binary_cross_entropy got the value 255\.0, but takes 0 to 1"):
        network.transform({"p": np.float32([0.5]), "y": np.float32([255])}, "eval")


class Weigh(TensorOp):
    shared = 1.0

    def __init__(self):
        super().__init__("p", "p")
        self.config, self.array, self.tensor = types.SimpleNamespace(of={"a": 1.0}), np.ones(3, "f4"), torch.ones(3)
        self.raw, self.packed = ctypes.c_double(1), array.array("d", [1])

    def forward(self, p, state):
        own = self.config.of["a"] * float(self.array.sum() / 3) * self.shared * getattr(self, "later", 1)
        own *= FACTOR.get() * self.raw.value * self.packed[0]
        return Reversed.apply(p) * own * self.tensor / state["epoch"]


def replace_weight(model, op):
    model[0].bias = nn.Parameter(torch.ones(4))
    model.current_optimizer.add_param_group({"params": [model[0].bias]})


CHANGES = {
    "rate": lambda model, op: set_lr(model, 0.1),
    "betas": lambda model, op: model.current_optimizer.param_groups[0].update(betas=(0.5, 0.6), weight_decay=0.3),
    "maximize": lambda model, op: model.current_optimizer.param_groups[0].update(maximize=True),
    "state": lambda model, op: model.current_optimizer.state.clear(),
    "step hook": lambda model, op: model.current_optimizer.register_step_post_hook(
        lambda *_: model[0].bias.data.mul_(0.5)
    ),
    "nested": lambda model, op: op.config.of.update(a=2.0),
    "array": lambda model, op: op.array.fill(2),
    "tensor": lambda model, op: op.tensor.fill_(2),
    "new tensor": lambda model, op: setattr(op, "tensor", torch.full((3,), 2.0)),
    "new attribute": lambda model, op: setattr(op, "later", 2),
    "class": lambda model, op: setattr(Weigh, "shared", 2.0),
    "global in backward": lambda model, op: globals().update(SCALE=2.0),
    "context variable": lambda model, op: FACTOR.set(2.0),
    "shared value": lambda model, op: setattr(op.raw, "value", 2),
    "packed value": lambda model, op: op.packed.insert(0, 2),
    "dropout": lambda model, op: setattr(model[3], "p", 0.6),
    "layer": lambda model, op: model.__setitem__(1, nn.ReLU()),
    "forward": lambda model, op: setattr(model[1], "forward", torch.sin),
    "frozen": lambda model, op: model[0].requires_grad_(False),
    "trainable": lambda model, op: setattr(MODEL_OPS[-1], "trainable", False),
    "weight": replace_weight,
    "data": lambda model, op: setattr(model[0].weight, "data", torch.arange(12.0).reshape(3, 4).T / 9),
    "forward hook": lambda model, op: model[0].register_forward_hook(lambda _, given, out: out * 2),
    "gradient hook": lambda model, op: model[0].weight.register_hook(lambda gradient: gradient.sign()),
}
MODEL_OPS = []


def changing(change):
    globals().update(SCALE=1.0)
    Weigh.shared = 1.0
    FACTOR.set(1.0)
    model = tiny.mlp("torch", optimizer=adam(), norm=True, dropout=0.2)
    ops = regression(model, op := Weigh())
    MODEL_OPS[:] = ops[:1]
    return model, ops, tiny.Hook(on_batch_end=lambda system, _: system.global_step == 2 and change(model, op))


@functools.cache
def unchanged():
    return fit(lambda: changing(lambda *_: None), False, tiny.batches(4)).weights


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_within_an_epoch_takes_effect(name, captures):
    epochs = 1 + (name == "weight")  # A new weight is trained from the next epoch on.
    run = both(lambda: changing(CHANGES[name]), rows=tiny.batches(4), epochs=epochs, atol=1e-5)
    assert abs(run.weights - unchanged()).max() > 1e-4
    assert bool(run.uncompiled) == (name in ("step hook", "gradient hook"))
    if name in ("rate", "betas", "tensor"):
        assert len(captures) == 1
    if name in ("nested", "class"):  # Another factor needs no other compiled code.
        assert len({made.first.graph.digest for made in captures}) == 1


class Noting(TensorOp):
    def __init__(self, act, model):
        super().__init__("p", "p")
        self.act, self.model, self.calls, self.log, self.rng = act, model, 0, [], np.random.default_rng(0)

    def forward(self, p, state):
        return p if state["warmup"] else p * (self.act(self, p) or 1)


class Library:
    """Its state has a name that the op's code does not mention."""

    ticks = 0

    def __getattr__(self, name):
        return self._tick

    def _tick(self):
        self.ticks += 1
        return 1 + self.ticks / 9


@functools.lru_cache
def cached_ones(size):
    return torch.ones(size)


EFFECTS = {
    "changes Noting.calls": lambda op, p: setattr(op, "calls", op.calls + 1) or op.calls / 3,
    "changes Noting.log": lambda op, p: op.log.append(1) or len(op.log) / 3,
    "changes Noting.kept": lambda op, p: setattr(op, "kept", p.detach()),
    "changes the context variable": lambda op, p: FACTOR.set(FACTOR.get() + 0.1) and FACTOR.get(),
    "draws from np.random": lambda op, p: np.random.rand(),
    "draws from Noting.rng": lambda op, p: op.rng.random(),
    "calls random.random": lambda op, p: random.random(),
    "calls time.time": lambda op, p: time.time() and None,
    "calls print": lambda op, p: print("seen"),
    "calls thread.": lambda op, p: logging.getLogger("op").error("seen"),
    "calls get_lr": lambda op, p: get_lr(op.model) * 5,
    "reads a number from a tensor": lambda op, p: p.sum().item() / 9,
    "uses a tensor's numpy": lambda op, p: float(op.model[0].bias.detach().numpy()[0]),
    "uses a tensor's tolist": lambda op, p: op.model[0].bias.tolist()[0],
    "calls tensor": lambda op, p: torch.tensor([op.model[3].bias[0]]).item(),
    "calls nonzero": lambda op, p: len((p > 0).nonzero()) / 6,
    "keeps a tensor": lambda op, p: len(cached_ones(3)),
}


@pytest.mark.parametrize("reason", EFFECTS)
def test_what_a_graph_would_not_repeat_happens_at_each_step_and_is_named(reason, captures, capsys):
    def make():
        cached_ones.cache_clear()
        FACTOR.set(1.0)
        model = tiny.mlp("torch", dropout=0.2)
        return model, regression(model, Noting(EFFECTS[reason], model))

    run = both(make, rows=tiny.batches(3))
    assert run.uncompiled.startswith("The train step is not one graph") and reason in run.uncompiled
    assert [[segment.part.ending for segment in made.first.walk()] for made in captures] == [["pause", "end"]]
    assert capsys.readouterr().out.count("seen") == 6 * (reason == "calls print")


class Odd(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear, self.outputs, self.library = kind, nn.Linear(3, 3), [], Library()
        self.lstm = nn.LSTM(3, 3) if kind == "lstm" else None
        if kind == "hook":
            self.linear.register_forward_hook(lambda layer, given, out: self.outputs.append(out.detach()))

    def forward(self, x):
        if self.kind == "checkpoint":
            return checkpoint(self.linear, x, use_reentrant=False)
        if self.kind == "state":
            return self.linear(x) * self.library.next_factor()
        return self.lstm(x)[0] if self.lstm else self.linear(x) + sum(self.outputs[-2:])


@pytest.mark.parametrize("kind", ["hook", "checkpoint", "state", "lstm"])
def test_a_model_that_no_graph_stands_for_runs_as_it_is(kind, captures):
    def make():
        model = fe.build(lambda: Odd(kind), adam(), model_name="odd")
        return model, regression(model)

    assert "Model 'odd' is not one graph" in both(make).uncompiled
    assert not captures


def restless():
    model = tiny.mlp("torch", optimizer=adam(), dropout=0.2)
    op = Weigh()
    return model, regression(model, op), tiny.Hook(on_batch_begin=lambda s, _: op.config.of.update(a=s.global_step / 9))


def flipping():
    """Two values take turns. With those that follow, that is one change too few for a pause."""
    model, op = tiny.mlp("torch", optimizer=adam()), Weigh()
    values = [1.5, 2.0, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 6.0, 6.0]
    turn = tiny.Hook(on_batch_begin=lambda system, _: op.config.of.update(a=values[system.global_step - 1]))
    return model, regression(model, op), turn


def steady():
    model = tiny.mlp("torch", optimizer=adam(), norm=True, dropout=0.2)
    return model, regression(model, merge_grad=2), LRScheduler(model, lambda step: 0.02 / step), EMA(model)


@pytest.mark.parametrize(("make", "stop"), [(restless, 4), (restless, 9), (flipping, 2), (steady, 3)])
def test_a_resumed_run_is_the_same_bit_for_bit(make, stop, tmp_path):
    rows = tiny.batches(10)
    whole = fit(make, True, rows)
    assert ("SimpleNamespace.of keeps changing" in whole.uncompiled) == (make is restless)
    fit(make, True, rows, traces=[RestoreWizard(tmp_path), StopAt(stop)])
    resumed = fit(make, True, rows, traces=[RestoreWizard(tmp_path)])
    assert len(resumed.losses) == 10 - stop
    assert make is restless or "keeps changing" not in resumed.uncompiled
    assert np.array_equal(resumed.weights, whole.weights)


def test_a_clock_that_fe_itself_calls_is_not_frozen():
    network = fe.Network(LambdaOp(functools.partial(time.perf_counter), None, "now"), framework="torch", compile=True)
    with pytest.warns(UserWarning, match="calls time.perf_counter"):
        first, second = (float(network.transform({"x": np.ones(1)}, "infer")["now"]) for _ in range(2))
    assert first != second


def test_a_language_model_of_transformers_matches_and_is_not_searched_whole():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    rows = [{key: np.arange(at, at + 12).reshape(4, 3) % 7 for key in "xy"} for at in range(3)]

    def make():
        model = fe.build(lambda: LlamaForCausalLM(LlamaConfig(vocab_size=7, use_cache=False, **sizes)), adam())
        loss = CrossEntropy(("p", "y"), "loss", from_logits=True)
        shorten = tiny.Hook(
            on_batch_end=lambda s, _: setattr(model.config, "num_hidden_layers", int(s.global_step < 2))
        )
        return model, [ModelOp(model, {"input_ids": "x"}, {"logits": "p"}), loss, UpdateOp(model, "loss")], shorten

    assert "is not one graph" not in both(make, rows=rows, atol=1e-5).uncompiled


def test_only_so_many_shapes_get_graphs(captures):
    network = fe.Network(LambdaOp(torch.sin, "x", "x"), framework="torch", compile=True)
    with pytest.warns(UserWarning, match="more than 8 shapes"):
        for size in [*range(1, 11), 1]:
            np.testing.assert_allclose(network.transform({"x": np.ones(size, "f4")}, "infer")["x"], [np.sin(1)] * size)
    assert len(captures) == 8


def test_the_profile_names_what_is_not_compiled(capsys):
    _, ops = predicate()
    pipeline = fe.Pipeline(tiny.dataset(tiny.batches(2)), batch_size=4, num_process=0)
    fe.Estimator(pipeline, fe.Network(ops, compile=True), 1).fit(verbose=0, profile=True)
    assert capsys.readouterr().out.count("Not compiled: While (network op 2) makes a decision.") == 1
