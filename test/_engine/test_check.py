"""Mistakes fail before step 1, and the message says where and what to do."""

import random

import numpy as np
import pytest
from tiny import Hook, batches, dataset, estimator, mlp, regression, weights

import fe
from fe.dataset import NumpyDataset
from fe.op import numpyop
from fe.op.numpyop.univariate import ExpandDims, Minmax
from fe.op.tensorop import Delete, LambdaOp, TensorOp
from fe.op.tensorop.loss import CrossEntropy, MeanSquaredError
from fe.op.tensorop.meta import Repeat, Sometimes, While
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import EpochScheduler
from fe.trace.metric import Accuracy


def refusal(run, kind=fe.GraphError):
    """The message and notes with which `fit` fails, before it has begun."""
    run.traces.append(Hook(on_begin=lambda *_: pytest.fail("the run began")))
    with pytest.raises(kind) as caught:
        run.fit(verbose=0)
    with pytest.raises(kind):
        run.check()
    return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


def test_a_misspelt_key():
    ops = regression(mlp("torch"))
    ops[1] = MeanSquaredError(inputs=("y_perd", "y"), outputs="mse")
    first, second, third = refusal(estimator(ops)).splitlines()
    assert first == "MeanSquaredError (network op 2) reads 'y_perd' in train mode, epoch 1, but nothing writes it."
    assert second == "Keys at that point: x, y, y_pred. Did you mean 'y_pred'?"
    assert third.startswith(f"MeanSquaredError was made at {__file__}:")
    assert third.endswith('ops[1] = MeanSquaredError(inputs=("y_perd", "y"), outputs="mse")')


def test_ops_in_the_wrong_order():
    forward, loss, update = regression(mlp("torch"))
    assert "only later, by ModelOp (network op 2). The ops are in the wrong order" in refusal(
        estimator([loss, forward, update])
    )


def test_a_mistake_in_a_late_epoch_another_mode_or_one_data_set():
    late = EpochScheduler({37: LambdaOp(abs, "z", "z")})
    assert "'z' in train mode, epoch 37" in refusal(estimator([late, *regression(mlp("torch"))], epochs=50))

    ops = [LambdaOp(abs, "x", "z", mode="!test"), LambdaOp(abs, "z", "w"), *regression(mlp("torch"))]
    message = refusal(estimator(ops, with_eval=True))
    assert "'z' in test mode" in message
    assert "LambdaOp would, but its mode" in message

    data = {"whole": dataset(batches()), "unlabelled": NumpyDataset({"x": batches()[0]["x"]})}
    run = fe.Estimator(fe.Pipeline(data, batch_size=4), fe.Network(regression(mlp("torch"))), 1)
    assert "'y' in train mode, epoch 1, ds_id 'unlabelled'" in refusal(run)


def test_a_pipeline_op_is_checked_too():
    pipeline = fe.Pipeline(dataset(batches()), batch_size=4, ops=Minmax("X", "x"))
    message = refusal(fe.Estimator(pipeline, fe.Network(regression(mlp("torch"))), 1))
    assert "Minmax (pipeline op 1) reads 'X'" in message
    assert "Did you mean 'x'?" in message


def test_a_traces_missing_input():
    message = refusal(estimator(regression(mlp("torch")), with_eval=True, traces=Accuracy("y", "pred")))
    assert "The trace Accuracy reads 'pred' in eval mode, epoch 1" in message
    assert "Did you mean 'y_pred'?" in message
    assert f"Accuracy was made at {__file__}" in message


def test_traces_that_wait_for_each_other():
    traces = [Hook("a", "b"), Hook("b", "a")]
    assert "neither can run first" in refusal(estimator(regression(mlp("torch")), traces=traces))


def test_an_unknown_monitor_name():
    assert "Did you mean 'y_pred'?" in refusal(estimator(regression(mlp("torch")), monitor_names="ypred"))


def test_a_deleted_key():
    ops = [Delete("y"), *regression(mlp("torch"))]
    assert "Delete (network op 1) has deleted it" in refusal(estimator(ops))


@pytest.mark.parametrize("control", [lambda op: While(op, lambda x: False), Sometimes])
def test_a_key_that_only_an_optional_body_writes(control):
    forward, *rest = regression(mlp("torch"))
    assert "Give 'y_pred' a starting value before" in refusal(estimator([control(forward), *rest]))
    assert "only the body of" in refusal(estimator([control(forward)], traces=Hook("y_pred")))


def test_the_body_of_a_loop_that_does_not_run_is_rehearsed(framework):
    loop = While(LambdaOp(lambda x: x.no_such_method(), "x", "x"), lambda x: False)
    assert "LambdaOp (network op 1.1)" in refusal(estimator([loop, *regression(mlp(framework))]), AttributeError)


def images(framework, ops):
    from fe.architecture import pytorch, tensorflow

    model = fe.build((pytorch if framework == "torch" else tensorflow).LeNet, "adam")
    data = NumpyDataset({"x": np.zeros((4, 28, 28), np.uint8), "y": np.arange(4)})
    network = fe.Network([ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce"), UpdateOp(model, "ce")])
    return fe.Estimator(fe.Pipeline(data, batch_size=4, ops=ops), network, 1)


@pytest.mark.parametrize(
    ("framework", "ops", "expected"),
    [
        ("torch", [ExpandDims("x", "x"), Minmax("x", "x")], "(4, 28, 28, 1), which is channels-last"),
        ("torch", [Minmax("x", "x")], "no channel axis"),
        ("torch", [ExpandDims("x", "x", axis=0)], "'x' is uint8"),
        ("tf", [ExpandDims("x", "x", axis=0)], "(4, 1, 28, 28), which is channels-first"),
    ],
)
def test_images_in_the_wrong_form(framework, ops, expected):
    message = refusal(images(framework, ops))
    assert expected in message
    assert f"ModelOp (network op 1) in train mode, epoch 1.\nModelOp was made at {__file__}" in message


def test_mixed_frameworks():
    ops = [ModelOp(mlp("torch", name="a"), "x", "h"), Repeat(ModelOp(mlp("tf", name="b"), "h", "h"), 2)]
    with pytest.raises(
        fe.GraphError, match=r"(?s)mixes frameworks.*'b' is a tensorflow model.*test_check.py.*'a' is a torch"
    ):
        fe.Network(ops)


def test_a_loss_that_does_not_depend_on_its_model(framework):
    used, other = mlp(framework), mlp(framework, name="other")
    message = refusal(estimator([*regression(used), UpdateOp(other, "mse")]))
    assert "The loss 'mse' does not depend on model 'other'" in message
    assert "UpdateOp (network op 4)" in message
    forward, loss, update = regression(used)
    assert "does not depend" in refusal(estimator([ModelOp(used, "x", "y_pred", gradients=False), loss, update]))
    assert "loop must hold the ModelOp" in refusal(estimator([forward, loss, Repeat(update, 2)]))


@pytest.mark.parametrize(
    ("fn", "outputs", "expected"),
    [
        (lambda x: x, ("a", "b"), "1 value, but has 2 outputs"),
        (lambda x: [x, x, x], ("a", "b"), "3 values, but has 2 outputs"),
        (lambda x: (x, x), "a", "2 values, but has 1 output"),
        (lambda x: None, "a", "0 values, but has 1 output"),
        (lambda x: x + 1, None, "1 value, but has 0 outputs"),
    ],
)
def test_a_wrong_number_of_outputs(fn, outputs, expected):
    assert expected in refusal(estimator([LambdaOp(fn, "x", outputs), *regression(mlp("torch"))]))


def test_a_wrong_number_of_model_outputs(framework):
    assert "returned 1 value, but its ModelOp has 2" in refusal(estimator([ModelOp(mlp(framework), "x", ("a", "b"))]))


def test_an_epoch_without_an_optimizer(framework):
    model = mlp(framework, optimizer=EpochScheduler({1: "sgd", 3: None}))
    assert "train mode, epoch 3" in refusal(estimator(regression(model), epochs=3), ValueError)


def test_what_fails_only_in_a_graph_fails_before_step_1():
    op = LambdaOp(lambda x: x.numpy(), "x", "x", mode="eval")
    run = estimator([op, *regression(mlp("tf"))], with_eval=True, traces=Hook(on_begin=lambda *_: pytest.fail("began")))
    with pytest.raises(AttributeError, match=r"LambdaOp \(network op 1\) in eval mode"):
        run.fit()
    run.traces.clear()
    assert run.fit(eager=True, verbose=0).history["eval"]["mse"]


def test_keys_are_checked_without_warm_up_too():
    with pytest.raises(fe.GraphError, match="Did you mean 'y_pred'"):
        estimator(regression(mlp("torch")), traces=Hook("ypred")).fit(warmup=False, verbose=0)


def test_parts_in_the_wrong_place():
    class Forgetful(TensorOp):
        def __init__(self):
            pass

    with pytest.raises(TypeError, match="NumpyOps go in Pipeline"):
        fe.Network([Minmax("x", "x")])
    with pytest.raises(TypeError, match=r"must call super\(\).__init__"):
        fe.Network([Forgetful()])
    assert "Pass an instance" in refusal(estimator(regression(mlp("torch")), traces=Accuracy), TypeError)


def test_check_leaves_no_mark(framework):
    from fe.backend._dispatch import get_framework

    model = mlp(framework, optimizer=EpochScheduler({1: "adam", 2: "sgd"}), norm=True, dropout=0.5)
    sometimes = Sometimes(LambdaOp(lambda x: x * (1 + random.random()), "x", "x"))
    noise = numpyop.LambdaOp(lambda x: x + np.random.rand(), "x", "x")
    pipeline = fe.Pipeline(dataset(batches()), dataset(batches()), batch_size=4, ops=noise)
    run = fe.Estimator(pipeline, fe.Network([sometimes, *regression(model)]), 2)

    def marks():
        extra = model.training if framework == "torch" else [variable.numpy() for variable in model.variables]
        generators = random.getstate(), np.random.get_state(), get_framework(framework).rng_state()
        return weights(model), extra, id(model.current_optimizer), sometimes.state_dict(), generators

    before = marks()
    run.check()
    np.testing.assert_equal(marks(), before)


def test_a_forgotten_batch_size_is_named():
    run = estimator(regression(mlp("tf")))
    run.pipeline.batch_size = None
    assert "The Pipeline has no batch_size here" in refusal(run, ValueError)


def test_reading_a_value_in_a_graph_suggests_eager():
    run = estimator([LambdaOp(lambda x: x * x.numpy().max(), "x", "x"), *regression(mlp("tf"))])
    with pytest.raises(AttributeError, match="or pass eager=True"):
        run.fit(verbose=0)


def test_a_misspelt_ds_id_and_a_missing_update_are_warned_of():
    pipeline = fe.Pipeline({"clinic": dataset(batches())}, batch_size=4, num_process=0)
    network = fe.Network([LambdaOp(lambda x: x, "x", "x", ds_id="clinik"), *regression(mlp("torch"))[:2]])
    with pytest.warns(UserWarning) as caught:
        fe.Estimator(pipeline, network, 1).check()
    assert "No data set has the ds_id 'clinik'. Did you mean 'clinic'? LambdaOp was made" in str(caught[0].message)
    assert "no UpdateOp, so no weight will change" in str(caught[1].message)
