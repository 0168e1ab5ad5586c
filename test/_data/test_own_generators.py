"""The generators that ops and data sets hold themselves."""

import functools
import random

import numpy as np
import pytest
import torch
from loading import assert_same, epoch_of, numbers

import fe
from fe.dataset import BatchDataset, CombinedDataset, ExtendDataset, FEDataset, GeneratorDataset, OpDataset
from fe.op.numpyop import Batch, LambdaOp, NumpyOp
from fe.op.numpyop._generators import generators_of
from fe.op.numpyop.meta import Repeat
from fe.op.numpyop.univariate import Minmax

KINDS = [
    np.random.default_rng,
    np.random.RandomState,
    random.Random,
    lambda seed: np.random.Generator(np.random.Philox(seed)),
    lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    lambda seed: torch.Generator().manual_seed(seed),
]
SHARED = np.random.default_rng(5)


def draw(rng):
    return rng.random() if hasattr(rng, "random") else torch.rand((), generator=rng, dtype=torch.float64).item()


class Noise(NumpyOp):
    def __init__(self, rng, output="r"):
        super().__init__(outputs=output)
        self.rng = rng

    def forward(self, data, state):
        return draw(self.rng)


class Noisy(FEDataset):
    def __init__(self, rng):
        self.rng = rng

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"y": index, "r": draw(self.rng)}


class Randomizable:
    """Like MONAI's transforms, which share their class's generator until they are given one."""

    R = np.random.RandomState(1)

    def __call__(self):
        return self.R.rand()


class Slotted:
    __slots__ = ("steps", "unused")

    def __init__(self, *steps):
        self.steps = {"all": steps}

    def __call__(self):
        return sum(step() for step in self.steps["all"])


def draws(pipeline, *keys, epochs=(1, 2)):
    batches = [batch for epoch in epochs for batch in epoch_of(pipeline, epoch=epoch)]
    return [value for key in keys or "r" for batch in batches for value in batch[key].tolist()]


def with_ops(ops, **options):
    fe.enable_deterministic(0)
    return fe.Pipeline(numbers(4), batch_size=2, ops=ops, **{"num_process": 0, **options})


def test_however_a_generator_is_held_its_draws_are_new_in_each_epoch_and_alike_in_workers():
    from fe.op.numpyop._albumentations import load_albumentations

    library = load_albumentations()

    def pipeline(num_process):
        closed = np.random.default_rng(1)
        compose = library.Compose([library.GaussNoise(p=1), library.RandomBrightnessContrast(p=1)])
        functions = [
            lambda: closed.random(),
            lambda rng=random.Random(2): rng.random(),  # noqa: B008
            lambda: SHARED.random(),
            np.random.default_rng(3).random,
            random.Random(3).random,
            functools.partial(draw, np.random.RandomState(4)),
            Slotted(Slotted(Randomizable())),
            lambda: compose(image=np.full((4, 4, 3), 0.5, np.float32))["image"].mean(dtype=float),
        ]
        ops = [LambdaOp(fn, outputs=f"f{n}") for n, fn in enumerate(functions)]
        ops += [Noise(kind(6 + n), f"k{n}") for n, kind in enumerate(KINDS)]
        keys = [op.outputs[0] for op in ops]
        return with_ops([*ops, Batch(), Noise(random.Random(20), "late")], num_process=num_process), [*keys, "late"]

    (here, keys), (there, _) = pipeline(0), pipeline(2)
    found = draws(here, *keys)
    assert len(set(found)) == len(found) == 8 * (len(keys) - 1) + 4
    assert draws(there, *keys) == found == draws(here, *keys)


@pytest.mark.parametrize("kind", KINDS)
def test_seeds_keep_their_meaning(kind):
    shared = kind(2)
    ops = [Noise(kind(0), "a"), Noise(shared, "s"), Minmax("x", "x"), Noise(kind(0), "twin"), Noise(kind(1), "b")]
    pipeline = with_ops([*ops, Noise(shared, "t")])
    assert draws(pipeline, "a") == draws(pipeline, "twin") == draws(with_ops(Noise(kind(0))))
    assert len(set(draws(pipeline, "a", "b", "s", "t"))) == 32
    assert not set(draws(with_ops(Noise(kind(0))))) & set(draws(with_ops(Noise(kind(1)))))
    assert draw(shared) == draw(kind(2))


def test_each_pass_of_a_loop_and_its_condition_draw_anew():
    rng, coin = np.random.default_rng(0), random.Random(0)
    add = LambdaOp(lambda seen: [*seen, rng.random()], "seen", "seen")
    ops = [LambdaOp(list, outputs="seen"), Repeat(add, lambda: coin.random() < 0.7), Batch(pad_value=-1)]
    pipeline = with_ops(ops)
    rows = draws(pipeline, "seen")
    values = [value for row in rows for value in row if value >= 0]
    assert len(set(values)) == len(values) > 8 and draws(pipeline, "seen") == rows


def test_draws_are_uniform():
    fe.enable_deterministic(0)
    pipeline = fe.Pipeline(numbers(2000), batch_size=500, ops=Noise(np.random.default_rng(0)), num_process=0)
    found = np.array(draws(pipeline, epochs=[1]))
    assert np.abs(np.sort(found) - np.linspace(0, 1, 2000)).max() < 0.04
    assert abs(np.corrcoef(found[1:], found[:-1])[0, 1]) < 0.07


WRAPPERS = [
    lambda make: make(),
    lambda make: make().split(0.5),
    lambda make: CombinedDataset([make(), make()]),
    lambda make: ExtendDataset(make(), 6),
    lambda make: torch.utils.data.Subset(torch.utils.data.ConcatDataset([make()] * 2), [0, 3, 4, 5]),
    lambda make: OpDataset(numbers(4), [Noise(make().rng)], "train"),
    lambda make: BatchDataset([make(), make()], 1),
    lambda make: torch.utils.data.DataLoader(make(), 2),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("kind", [np.random.default_rng, random.Random])
def test_a_data_set_with_an_unseeded_generator_resumes_exactly(wrap, kind):
    def pipeline():
        data = wrap(lambda: Noisy(kind()))
        size = None if isinstance(data, BatchDataset | torch.utils.data.DataLoader) else 2
        return fe.Pipeline(data, batch_size=size, num_process=0)

    first, second = pipeline(), pipeline()
    before = draws(first, epochs=[1])
    second.load_state_dict(first.state_dict())
    after = draws(first, epochs=[2])
    assert draws(second, epochs=[2]) == after and len({*before, *after}) == 2 * len(after)


def test_streams_of_training_and_of_evaluation_draw_different_samples():
    def endless():
        while True:
            yield {"r": np.random.rand()}

    pipeline = fe.Pipeline(*(GeneratorDataset(endless, 4) for _ in range(3)), batch_size=4)
    assert len({r for mode in ("train", "eval", "test") for r in epoch_of(pipeline, mode)[0]["r"]}) == 12


def test_the_search_passes_over_data_and_the_global_generators():
    class Unread(list):
        def __iter__(self):
            for count, item in enumerate(super().__iter__()):
                assert count < 200
                yield item

    data = Noisy([np.random.rand, random.random, torch.default_generator, random.SystemRandom()])
    data.rows, data.itself = Unread({"path": str(n)} for n in range(1000)), data
    assert not generators_of(data)
    assert len(generators_of([Noisy(random.Random(n)) for n in range(150)])) == 150


def test_a_cursor_resumes_within_an_epoch():
    pipeline = with_ops(Noise(np.random.RandomState(0)))
    with pipeline("train") as loader:
        next(loader)
        cursor, rest = loader.state_dict(), list(loader)
    with with_ops(Noise(np.random.RandomState(0)))("train") as loader:
        loader.load_state_dict(cursor)
        assert_same(list(loader), rest)
