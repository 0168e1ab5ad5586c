"""The private names of torch, TensorFlow and Keras still mean what fe takes them for."""

import numpy as np
import pytest


def test_torch_kernels():
    import torch

    from fe.backend._torch import private

    x = [torch.tensor([3.0, -4.0])]
    assert private.foreach_norm(x)[0] == 5
    assert private.foreach_mul(x, 2)[0].tolist() == [6, -8]
    assert private.foreach_clamp_max(private.foreach_clamp_min(x, -1), 1)[0].tolist() == [1, -1]
    settings = {"lr": 0.5, "beta1": 0.9, "beta2": 0.99, "eps": 0, "amsgrad": False, "maximize": False}
    for kernel, expected in ((private.fused_adam, 0.5), (private.fused_adamw, 0.25)):
        weight = torch.ones(1)
        state = [torch.zeros(1)], [torch.zeros(1)], [], [torch.ones(())]
        kernel([weight], [torch.ones(1)], *state, weight_decay=0.5, **settings)
        assert weight.item() == pytest.approx(expected)


def test_torch_modules_and_optimizers():
    import torch

    from fe.backend._torch import private

    norm = torch.nn.BatchNorm1d(2, track_running_stats=False)
    assert isinstance(norm, private.Normalization)
    assert isinstance(torch.nn.Conv2d(1, 1, 1), private.Convolution)
    assert isinstance(torch.ops.aten.add.Tensor, private.Operator)
    assert private.buffers(norm)["running_mean"] is None
    optimizer = torch.optim.SGD(norm.parameters())
    assert not any(private.step_hooks(optimizer))
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        with register(print):
            assert any(private.step_hooks(optimizer))
    with private.compiler_settings():
        assert torch._dynamo.config.recompile_limit == 128


def test_torch_autograd():
    import torch

    from fe.backend._torch import private

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            running.append(private.running_node())
            return 2 * gradient

    running, weight, number = [], torch.ones((), requires_grad=True), private.next_node_number()
    y = Twice.apply(weight)
    assert (private.function_of(y.grad_fn), private.node_number(y.grad_fn)) == (Twice, number)
    for run in map(private.backward_engine, (True, False)):
        assert not run.__name__.startswith("_public")
        assert run((y,), (torch.ones(()),), True, False, (weight,), True, accumulate_grad=False) == (2,)
    assert running == [y.grad_fn] * 2
    assert not private.has_gradient_hooks(weight)
    weight.register_post_accumulate_grad_hook(print)
    assert private.has_gradient_hooks(weight)
    x = torch.ones(1)
    assert private.version(x) + 1 == private.version(x.add_(1))


def test_tensorflow_graphs_tapes_and_seeds():
    import tensorflow as tf

    from fe.backend._tensorflow import private

    def body(x):
        private.flag_op(x.op, "_flagged")
        return [tf.cond(x > 0, lambda: tf.sin(x), lambda: x)]

    def note(kind, inputs, attrs, outputs, op_name=None, graph=None):
        kinds.append(kind)
        return outputs

    kinds = []
    private.add_op_callback(note)
    try:
        graph = tf.function(body, autograph=False).get_concrete_function(tf.TensorSpec(()))
    finally:
        private.remove_op_callback(note)
    assert "Greater" in kinds
    assert float(private.flat_call(graph)([tf.constant(1.0)])[0]) == pytest.approx(np.sin(1))
    array = np.ones(64, "f4")
    tensor = private.host_tensor(array)
    array += 1
    assert (tensor.numpy().tolist(), tensor.dtype) == ([1] * 64, tf.float32)
    assert "CPU" in tensor.device
    assert "Sin" in {node.op for node in private.inner_nodes(graph.graph)}
    assert "_flagged" in graph.inputs[0].op.node_def.attr
    for jit in (False, True):
        asked = tf.function(lambda: tf.constant(private.is_traced_for_xla()), jit_compile=jit, autograph=False)
        assert bool(asked()) is jit
    with tf.GradientTape() as tape:
        with private.recording_unannounced(tape):
            assert not private.is_recording(tape)
        assert private.is_recording(tape)
    before = private.eager_generator()
    tf.random.set_seed(5)
    assert private.global_seed() == 5
    assert private.eager_generator() is not before


def test_keras_layers_and_optimizers():
    import keras

    from fe.backend._tensorflow import private

    dense = keras.layers.Dense(1, "sigmoid", kernel_regularizer="l2", activity_regularizer="l2")
    model = keras.Sequential([dense])
    assert hasattr(model(np.ones((1, 1), "f4")), private.LOGITS)
    assert dense in private.all_layers(model, include_self=False)
    assert list(map(id, private.own_parts(dense))) == [id(dense.kernel), id(dense.bias)]
    assert len(private.losses_of(dense)) == len(private.regularization_losses(model)) == 1
    private.replace_losses(dense, lambda losses: [])
    assert len(model.losses) == 1
    optimizer = keras.optimizers.Adam(use_ema=True)
    optimizer.build(model.weights)
    held = [*private.adam_moments(optimizer, dense.bias), private.moving_averages(optimizer)[1]]
    assert set(map(id, held)) == set(map(id, private.optimizer_state(optimizer, dense.bias)))
    assert {*vars(dense), *vars(dense.kernel), *vars(optimizer)} >= private.SETTINGS
    state = private.global_seed_generator().state
    before = state.numpy().tolist()
    keras.random.uniform(())
    assert state.numpy().tolist() != before


def test_a_name_of_keras_that_is_gone_is_named_where_it_is_used():
    from fe.backend._tensorflow import private

    gone = private._function("keras.src.no_such_module", "global_seed_generator")
    with pytest.raises(RuntimeError, match=r"no_such_module.global_seed_generator, which TensorFlow \d"):
        gone()


def test_probabilities_are_refused_if_keras_keeps_their_logits_elsewhere(monkeypatch):
    import keras

    from fe.backend import binary_crossentropy
    from fe.backend._tensorflow import private

    logits, truth = keras.ops.full((1, 1), 40.0), keras.ops.zeros((1, 1))
    assert float(binary_crossentropy(keras.activations.sigmoid(logits), truth)) == pytest.approx(40)
    monkeypatch.setattr(private, "LOGITS", "_renamed")
    monkeypatch.setattr(private, "check_logits", private.check_logits.__wrapped__)
    with pytest.raises(RuntimeError, match="from_logits=True"):
        binary_crossentropy(keras.activations.sigmoid(logits), truth)
    assert float(binary_crossentropy(logits, truth, from_logits=True)) == pytest.approx(40)


def test_a_keras_adam_with_a_new_argument_is_not_fused():
    import keras

    from fe.backend._tensorflow.optimizer import _knows_arguments

    class Newer(keras.optimizers.Adam):
        def __init__(self, bias_correction=True, **kwargs):
            super().__init__(**kwargs)

    assert _knows_arguments(keras.optimizers.Adam) and not _knows_arguments(Newer)


def test_a_seed_that_waits_gives_the_draws_of_one_that_does_not():
    import keras

    from fe.backend._tensorflow import private

    def draws(at_once):
        private._set_global(private._GENERATOR, None)
        private.seed_global_generator(5, at_once)
        assert isinstance(private.global_seed_generator(), keras.random.SeedGenerator) is at_once
        return [float(keras.random.uniform(())) for _ in range(2)]

    assert draws(False) == draws(True)
    assert keras.layers.Dropout(0.5).variables[0].name == private.seed_state_name()
