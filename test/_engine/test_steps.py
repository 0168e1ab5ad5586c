import numpy as np
import pytest
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fe
from fe.backend._dispatch import handle_of
from fe.distribute import Placement, Strategy
from fe.op.tensorop import LambdaOp, TensorOp
from fe.trace.adapt import EMA, LRScheduler
from fe.trace.io import RestoreWizard, TensorBoard
from fe.trace.metric import MeanAbsoluteError


def fit(framework, n, rows=23, extra=(), log_steps=10, eager=False, **update):
    """Returns the weights, the history, what each on_batch_end saw, and the steps at which a call ended."""
    model, seen, ends = tiny.mlp(framework, name="net"), [], []

    def look(system, data):
        seen.append((system.mode, system.global_step, system.batch_idx, *data["y_pred"].numpy()[0], data.get("net_lr")))
        if system.mode == "train" and not system.engine.latest.ahead:
            ends.append(system.global_step)

    data = tiny.dataset(tiny.batches(rows, 1))
    traces = [LRScheduler(model, lambda step: 0.2 / step), EMA(model, 0.6), MeanAbsoluteError("y", "y_pred"), *extra]
    estimator = fe.Estimator(
        fe.Pipeline(data, data, batch_size=2, num_process=0, shuffle=False),
        fe.Network(tiny.regression(model, **update)),
        2,
        traces=[*traces, tiny.Hook("y_pred", on_batch_end=look)],
        log_steps=log_steps,
        steps_per_execution=n,
    )
    history = estimator.fit(verbose=0, eager=eager).history
    return tiny.weights(model).tolist(), history, seen, ends


@settings(suppress_health_check=list(HealthCheck))
@given(n=st.integers(2, 9), rows=st.integers(1, 30), log_steps=st.integers(0, 7), merge=st.integers(1, 3))
def test_any_number_of_steps_per_call_gives_the_same_run(n, rows, log_steps, merge):
    many, one = (fit("torch", count, rows, log_steps=log_steps, merge_grad=merge) for count in (n, 1))
    assert many[:3] == one[:3]


def test_one_graph_call_gives_the_same_run():
    many, one = fit("tf", 4, merge_grad=2), fit("tf", 1, merge_grad=2)
    np.testing.assert_allclose(many[0], one[0], atol=1e-6)
    assert [row[:3] + row[-1:] for row in many[2]] == [row[:3] + row[-1:] for row in one[2]]
    np.testing.assert_allclose([row[3:6] for row in many[2]], [row[3:6] for row in one[2]], atol=1e-6)
    assert many[1]["train"]["net_lr"] == one[1]["train"]["net_lr"]
    assert many[1]["eval"]["mse"] == pytest.approx(one[1]["eval"]["mse"])
    assert many[3] == [1, 5, 9, 10, 12, 16, 20, 24]


def test_a_call_crosses_no_log_checkpoint_histogram_or_epoch(tmp_path):
    extra = [RestoreWizard(tmp_path, every_steps=7), TensorBoard(tmp_path, weight_histogram_freq=19)]
    assert fit("torch", 5, extra=extra)[3] == [1, 6, 7, 10, 12, 14, 19, 20, 21, 24]


def test_a_stop_takes_effect_at_the_end_of_the_call():
    def stop(system, data):
        system.stop_training |= system.global_step == 3

    assert [row[1] for row in fit("torch", 4, extra=[tiny.Hook(on_batch_end=stop)])[2]] == [1, 2, 3, 4, 5]


def test_another_on_batch_begin_forces_single_steps():
    with pytest.warns(UserWarning, match="Hook.on_batch_begin must run before each step"):
        ends = fit("torch", 4, extra=[tiny.Hook(mode="train", on_batch_begin=lambda *_: None)])[3]
    assert ends == list(range(1, 25))


def test_a_fault_names_its_own_step(framework):
    rows = tiny.batches(8)
    rows[4]["y"][0] = np.nan
    model = tiny.mlp(framework)
    with pytest.raises(fe.NonFiniteError, match="at step 5"):
        tiny.estimator(tiny.regression(model), rows, steps_per_execution=8).fit(verbose=0)
    assert np.isfinite(tiny.weights(model)).all()


def test_outputs_whose_shape_varies_are_still_given_for_each_step():
    import tensorflow as tf

    rows, sizes = tiny.batches(6), []
    ops = [LambdaOp(lambda x: tf.boolean_mask(x, x > 0), "x", "kept"), *tiny.regression(tiny.mlp("tf"))]
    look = tiny.Hook("kept", on_batch_end=lambda system, data: sizes.append(len(data["kept"])))
    tiny.estimator(ops, rows, traces=look, steps_per_execution=4).fit(verbose=0)
    assert sizes == [(batch["x"] > 0).sum() for batch in rows]


class Weighted(TensorOp):
    def __init__(self):
        super().__init__("mse", "mse")
        self.weight = 1.0

    def forward(self, data, state):
        return data * self.weight


def steered(framework, n, what, when):
    """The weights after a run in which a trace halves something at the end of each step for which `when` holds."""
    model, op, config = tiny.mlp(framework), Weighted(), {"weight": 1.0}
    *forward, update = tiny.regression(model)

    def change(system, data):
        if not when(system.global_step):
            return
        if what == "rate":
            fe.backend.set_lr(model, fe.backend.get_lr(model) / 2)
        elif what == "attribute":
            op.weight /= 2
        else:
            config["weight"] /= 2

    ops = [*forward, op, LambdaOp(lambda loss: loss * config["weight"], "mse", "mse"), update]
    options = {"traces": tiny.Hook(on_batch_end=change), "steps_per_execution": n, "log_steps": 0}
    tiny.estimator(ops, tiny.batches(7), **options).fit(verbose=0)
    return tiny.weights(model)


@pytest.mark.parametrize("what", ["rate", "attribute", "closure"])
def test_a_trace_that_changes_a_setting_forces_single_steps(framework, what):
    with pytest.warns(UserWarning, match="takes one step for each call"):
        many = steered(framework, 4, what, lambda step: step % 2)
    np.testing.assert_allclose(many, steered("torch", 1, what, lambda step: step % 2), atol=1e-6)


@pytest.mark.parametrize("what", ["rate", "attribute", "closure"])
def test_a_first_change_in_the_middle_of_a_call_is_an_error(what):
    with pytest.raises(fe.GraphError, match=r"up to 5 .* steps_per_execution=1"):
        steered("torch", 4, what, lambda step: step == 3)


def test_a_strategy_places_each_model():
    class Halving(Placement):
        def gradients(self, loss, weights, share, backward):
            return super().gradients(loss / 2, weights, share, backward)

        def norm(self, gradients):
            return super().norm(gradients) * 0

    class Own(Strategy):
        def launch(self, job):
            job.run()

        def place(self, model, group):
            return Halving(model, group)

    model, twin = tiny.mlp("torch"), tiny.mlp("torch")
    tiny.estimator(tiny.regression(model, clip_norm=1e-6), tiny.batches(3), strategy=Own()).fit(verbose=0)
    fe.backend.set_lr(twin, tiny.LR / 2)
    tiny.estimator(tiny.regression(twin), tiny.batches(3)).fit(verbose=0)
    np.testing.assert_allclose(tiny.weights(model), tiny.weights(twin), atol=1e-7)
    assert handle_of(model).record.placement is None
