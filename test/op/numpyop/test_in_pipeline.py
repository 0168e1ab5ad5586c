"""Every built-in op in a real Pipeline: stacked or one sample at a time, in this process or in workers."""

import cv2
import numpy as np
import pytest
from geometric import CASES, make, roles_of
from loading import epoch_of
from scipy.io import savemat
from univariate_tools import IMAGE_OPS, OTHER_OPS, lookup, picture

import fe
from fe._core.seeds import set_seed
from fe.op.numpyop import Batch, _run
from fe.op.numpyop.multivariate import Albumentation, ReadMat
from fe.op.numpyop.univariate import Minmax, Tokenize
from fe.op.numpyop.univariate._image import WrappedOp

COUNT = 8


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    """One Pipeline for each number of workers, on a data set with a column for each kind of op."""
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for seed, suffix in enumerate(["png", "jpg", "bmp"]):
        cv2.imwrite(str(folder / f"image.{suffix}"), picture(seed=seed))
    matrices = [str(tmp_path_factory.mktemp("matrices") / "values.mat") for _ in range(COUNT)]
    for path in matrices:
        savemat(path, {"out": rng.random((2, 3))})
    data = {name: batch(rng, COUNT, folder) for name, (_, batch) in OTHER_OPS.items()} | {
        "image": np.stack([picture(60, 80, seed) for seed in range(COUNT)]),
        "mask": (rng.random((COUNT, 60, 80)) < 0.01).astype(np.int64),
        "masks": rng.random((COUNT, 2, 60, 80)) < 0.5,
        "bbox": np.array([[[20 + row, 20, 35 + row, 30, 9]] for row in range(COUNT)]),
        "keypoints": np.array([[[30 + row, 25]] for row in range(COUNT)]),
        "near": np.array([[15, 15, 55, 50]] * COUNT),
        "ReadMat": matrices,
    }
    found = {count: fe.Pipeline(data, num_process=count) for count in (0, 2, 4)}
    yield found
    for pipeline in found.values():
        pipeline.runtime.release()


def assert_the_same_everywhere(pipelines, op, workers=(2, 4)):
    def results(count, size):
        keep = Batch(size, collate_fn=lambda samples: {key: [s[key] for s in samples] for key in op.outputs})
        pipelines[count].ops = [op, keep]
        batches = epoch_of(pipelines[count], epoch=2)
        return [value for key in op.outputs for batch in batches for value in batch[key]]

    set_seed(3)
    alone = results(0, 1)
    assert len(alone) == COUNT * len(op.outputs)
    for count, size in [(0, COUNT), *((count, 2) for count in workers)]:
        for found, expected in zip(results(count, size), alone, strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", [*IMAGE_OPS, *OTHER_OPS])
def test_univariate(pipelines, name):
    kind, arguments = lookup(name)
    op = kind(inputs=name if name in OTHER_OPS else "image", outputs="out", mode="train", **arguments)
    # Each worker takes seconds to import albumentations.
    assert_the_same_everywhere(pipelines, op, (2,) if issubclass(kind, WrappedOp) else (2, 4))


@pytest.mark.parametrize("labelled", [False, True], ids=["stacked", "with-every-label"])
@pytest.mark.parametrize("name", CASES)
def test_geometric(pipelines, name, labelled):
    roles = roles_of(name) if labelled else ["image", "mask", *["bbox"] * ("BBoxSafe" in name)]
    assert_the_same_everywhere(pipelines, make(name, roles))


def test_read_mat(pipelines):
    assert_the_same_everywhere(pipelines, ReadMat("ReadMat", "out"))


def test_a_wrapped_transform(pipelines):
    transform = pytest.importorskip("albumentations").Rotate(p=1)
    assert_the_same_everywhere(pipelines, Albumentation(transform, image_in="image", mask_in="mask"), (2,))


def test_only_users_code_pays_for_seeding(monkeypatch):
    monkeypatch.setattr(_run, "seeding", lambda: pytest.fail("The global generators were seeded."))
    batch = fe.Pipeline({"x": ["a b", "c d"]}, batch_size=2, ops=Tokenize("x", "x")).get_results()
    assert batch["x"].tolist() == [["a", "b"], ["c", "d"]]


def test_users_code_inside_a_built_in_op_is_seeded():
    class Draws:
        def forward(self, data, state):
            return [np.random.rand()]

    class Mixed(Draws, Tokenize):
        pass

    class Whole(Minmax):
        def forward_batch(self, data, state):
            return [np.random.rand(2)]

    given = Tokenize("x", "out", tokenize_fn=lambda text: [np.random.rand()])
    for ops in ([given], [Mixed("x", "out")], [Batch(), Whole("x", "out")]):
        pipeline = fe.Pipeline({"x": ["a", "b"]}, batch_size=2, ops=ops)
        first = pipeline.get_results()["out"]
        assert len(np.unique(first)) == 2
        np.testing.assert_array_equal(pipeline.get_results()["out"], first)
