"""What the built-in ops declare of themselves is what they do."""

import geometric
import numpy as np
import pytest
from univariate_tools import IMAGE_OPS, OTHER_OPS, lookup, picture, seeded

from fe._inference.chance import is_random
from fe._plan.node import Node
from fe.op import numpyop, tensorop
from fe.op.numpyop import meta, multivariate, univariate
from fe.op.tensorop import augmentation
from fe.op.tensorop import meta as tensor_meta


def check(op, inputs):
    """An op is declared to draw, and is found to be random, if one sample gets different results at several places."""
    first, *others = (op.forward(inputs, seeded(position))[0] for position in range(12))
    varies, draws = not all(np.array_equal(first, other) for other in others), op.__fe_spec__().draws
    assert draws in (("always", "from_ranges") if varies else ("never", "from_ranges"))
    assert is_random(Node(op, "")) == varies


def test_every_op_of_a_pipeline_is_tried():
    assert set(univariate.__all__) == {*IMAGE_OPS, *OTHER_OPS}
    assert set(multivariate.__all__) == {*geometric.CASES, "Albumentation", "ReadMat"}


@pytest.mark.parametrize("name", IMAGE_OPS)
def test_an_op_on_images_is_declared_to_draw_if_it_does(name):
    kind, arguments = lookup(name)
    op = kind(inputs="x", outputs="x", **arguments)
    image = picture() / np.float32(255) if name == "FromFloat" else picture()
    check(op, [image])


@pytest.mark.parametrize("name", [name for name in OTHER_OPS if name != "ReadImage"])
def test_the_ops_on_labels_and_text_draw_nothing(name):
    kind, arguments = lookup(name)
    op = kind(inputs="x", outputs="x", **arguments)
    (value,) = OTHER_OPS[name][1](np.random.default_rng(0), 1, None)
    check(op, [value])


@pytest.mark.parametrize("name", geometric.CASES)
def test_a_geometric_op_is_declared_to_draw_if_it_does(name):
    sample = {
        "image": picture(60, 80),
        "mask": np.tri(60, 80, dtype=np.uint8) * (np.arange(80) % 9 > 0),
        "near": np.array([9, 9, 40, 40]),
    }
    sample["bbox"] = np.array([[9.0, 9, 40, 40, 1]])
    op = geometric.make(name, [role for role in geometric.roles_of(name) if role in sample])
    check(op, [sample[key] for key in op.inputs])


@pytest.mark.parametrize("name", augmentation.__all__)
def test_an_augmentation_of_batches_is_declared_to_draw(name):
    spec = getattr(augmentation, name)(["x", "y"], ["x", "y"]).__fe_spec__()
    assert spec.draws == "always" and spec.has_generator


@pytest.mark.parametrize(("control", "ops"), [(meta, numpyop), (tensor_meta, tensorop)])
def test_a_choice_is_random_if_it_can_go_more_than_one_way(control, ops):
    first, second = ops.LambdaOp(abs, "x", "x"), ops.LambdaOp(abs, "x", "x")

    def random(op, *active):
        return is_random(Node(op, "", tuple(Node(inner, "") for inner in active)))

    assert [random(control.Sometimes(first, prob), first) for prob in (0, 0.5, 1)] == [False, True, False]
    assert random(control.OneOf(first, second), first, second)
    assert not random(control.OneOf(first, second), first)
    assert not random(control.OneOf(first, second, probs=[1, 0]), first, second)
    assert not random(control.Fuse([first, second]), first, second)


def test_a_subclass_inherits_the_declaration_and_a_namesake_does_not():
    class Mine(multivariate.RandomCrop):
        pass

    class RandomCrop(numpyop.NumpyOp):
        pass

    assert is_random(Node(Mine(4, 4, image_in="x"), ""))
    assert not is_random(Node(RandomCrop("x", "x"), ""))
