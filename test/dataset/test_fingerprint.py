"""A fingerprint changes with the rows, their order and the class names, and with nothing else."""

import copy
import json
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fe.dataset import (
    BatchDataset,
    CombinedDataset,
    CSVDataset,
    DirDataset,
    ExtendDataset,
    FEDataset,
    GeneratorDataset,
    InterleaveDataset,
    LabeledDirDataset,
    NumpyDataset,
    SiameseDirDataset,
)
from fe.dataset._fingerprint import VARIES, fingerprint


def changed(one, other):
    """The names of the facts that a resume would find different."""
    first, second = (data if isinstance(data, dict) else fingerprint(data) for data in (one, other))
    pairs = {name: (first.get(name), second.get(name)) for name in first | second}
    return {name for name, pair in pairs.items() if pair[0] != pair[1] and VARIES not in pair}


class Rows(FEDataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index]}


class Frame(Rows):
    def __getitem__(self, index):
        return {"x": self.rows.iloc[index]["x"]}


class Record:
    def __init__(self, number):
        self.number = number


def torch_data():
    return pytest.importorskip("torch.utils.data")


def tensors(numbers):
    import torch

    return torch_data().TensorDataset(torch.tensor(numbers).bfloat16(), torch.zeros(len(numbers)))


def split_of(dataset):
    return dataset.split(0.5, seed=1)


def table(numbers):
    return NumpyDataset({"x": np.array(numbers)})


KINDS = {
    "numbers": table,
    "texts": lambda numbers: NumpyDataset({"x": [f"é{n}" for n in numbers]}),
    "ragged": lambda numbers: NumpyDataset({"x": [np.full(n % 3 + 1, n) for n in numbers]}),
    "gaps": lambda numbers: NumpyDataset({"x": [None if n == 3 else str(n) for n in numbers]}),
    "dates": lambda numbers: NumpyDataset(pd.DataFrame({"x": pd.to_datetime(numbers, unit="D", utc=True)})),
    "arrow": lambda numbers: NumpyDataset(pa.table({"x": [str(n) for n in [0, *numbers]]}).slice(1)),
    "list": lambda numbers: [{"x": n, "y": [n, "a"]} for n in numbers],
    "own list": Rows,
    "own array": lambda numbers: Rows(np.array(numbers).astype(str)),
    "own pairs": lambda numbers: Rows([(f"/data/{n}.png", 0) for n in numbers]),
    "own paths": lambda numbers: Rows([Path(f"/data/{n}/a.png") for n in numbers]),
    "own objects": lambda numbers: Rows([Record(n) for n in numbers]),
    "own dict": lambda numbers: Rows(dict(enumerate(numbers))),
    "own frame": lambda numbers: Frame(pd.DataFrame({"x": [str(n) for n in numbers]})),
    "own table": lambda numbers: Rows(pa.table({"x": [{"a": n} for n in numbers]})),
    "own split": lambda numbers: split_of(Rows(numbers)),
    "combined": lambda numbers: CombinedDataset([table(numbers), table([1])]),
    "batches": lambda numbers: BatchDataset([table([1]), Rows(numbers)], 1),
    "interleaved": lambda numbers: InterleaveDataset({"a": table(numbers), "b": table([1])}),
    "extended": lambda numbers: ExtendDataset(Rows(numbers), 5),
    "tensors": tensors,
    "subset": lambda numbers: torch_data().Subset(tensors(range(200)), numbers),
    "concat": lambda numbers: torch_data().ConcatDataset([tensors(numbers), tensors(range(10))]),
    "loader": lambda numbers: torch_data().DataLoader(tensors(numbers), 4, shuffle=True),
    "sampler": lambda numbers: torch_data().DataLoader(
        tensors(range(200)), sampler=torch_data().SubsetRandomSampler(numbers)
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_edit_of_the_rows_shows(kind):
    make, numbers, rng = KINDS[kind], list(range(100)), random.Random(0)
    saved = fingerprint(make(numbers))
    assert fingerprint(make(list(numbers))) == saved
    assert all(isinstance(text, str) and len(text) <= 100 for text in saved.values())
    for _ in range(5):
        first, second = rng.sample(range(90), 2)
        swapped, edited = list(numbers), list(numbers)
        swapped[first], swapped[second], edited[first] = second, first, 150
        for other in (swapped, edited, numbers[:first] + numbers[first + 1 :], [*numbers, 100]):
            assert changed(saved, make(other))


def test_the_facts_name_what_changed():
    data = NumpyDataset({"x": np.arange(4), "y": ["dog", "cat", "cat", "dog"]})
    other = copy.copy(data)
    data.number_classes("y")
    other.number_classes("y", {"cat": 1, "dog": 0})
    facts = fingerprint(data)
    assert (facts["rows"], facts["class names"]) == ("4", "['cat', 'dog']")
    assert fingerprint(other)["class names"] == "['dog', 'cat']"
    assert changed(data, other) == {"column 'y'", "class names"}
    data[1]["x"] = 9
    assert changed(facts, data) == {"column 'x'"}


@pytest.mark.parametrize("make", [table, Rows, lambda numbers: CombinedDataset([table(numbers)])])
def test_a_split_counts_by_its_rows(make):
    def part(*rows):
        return make(list(range(40))).split([*rows, *range(30, 40)])

    assert not changed(part(1, 2), part(1, 2))
    assert changed(part(1, 2), part(1, 3)) == {"rows of the split"}


def test_the_layout_of_a_composed_set_counts():
    parts = [table([1, 2]), table([3, 4])]
    assert changed(BatchDataset(parts, [1, 2]), BatchDataset(parts, [2, 1])) == {"num_samples"}
    assert changed(BatchDataset(parts, 2, [0.5, 0.5]), BatchDataset(parts, 2, [0.4, 0.6])) == {"probability"}
    assert changed(InterleaveDataset(parts), InterleaveDataset(parts, [1, 0])) == {"pattern"}
    assert changed(ExtendDataset(parts[0], 3), ExtendDataset(parts[0], 4)) == {"rows", "length"}
    assert changed(CombinedDataset(parts), CombinedDataset(parts[::-1]))


def listed(root):
    lines = [f"{path.relative_to(root)},{path}" for path in sorted(root.glob("*/*"))]
    (root.parent / "rows.csv").write_text("\n".join(["near,far", *lines]))
    return CSVDataset(root.parent / "rows.csv")


FOLDERS = {
    "dir": DirDataset,
    "labelled": LabeledDirDataset,
    "siamese": SiameseDirDataset,
    "csv": listed,
    "paths": lambda root: Rows(sorted(root.glob("*/*"))),
    "relative": lambda root: Rows(sorted(map(os.path.relpath, root.glob("*/*")))),
    "pairs": lambda root: Rows([(str(path), 0) for path in sorted(root.glob("*/*"))]),
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_files_count_by_their_relative_names_and_sizes(kind, tmp_path):
    make, root, moved = FOLDERS[kind], tmp_path / "a" / "data", tmp_path / "elsewhere" / "mounted"
    for name in ("cat", "dog"):
        (root / name).mkdir(parents=True)
        for number in range(10):
            (root / name / f"{number}.png").write_bytes(b"." * number)
    saved = fingerprint(make(root))
    shutil.move(root, moved)
    os.utime(moved / "cat" / "1.png", (0, 0))
    assert fingerprint(make(moved)) == saved
    (moved / "cat" / "1.png").write_bytes(b"longer")
    assert changed(saved, make(moved))
    (moved / "cat" / "1.png").write_bytes(b".")
    (moved / "cat").rename(moved / "cow")
    assert changed(saved, make(moved))


def test_paths_count_from_a_folder_that_only_one_of_many_reveals():
    def under(root):
        return NumpyDataset({"x": [f"{root}/{'ab'[n == 1]}/{n}.png" if n != 7 else "" for n in range(5000)]})

    assert fingerprint(under("/data")) == fingerprint(under("/mnt/a/copy"))


def test_two_swapped_rows_show_in_columns_too_large_to_hash_whole():
    images = np.random.default_rng(0).integers(0, 256, (12_000, 32, 32, 3), np.uint8)
    saved = fingerprint(NumpyDataset({"x": images}))
    assert fingerprint(NumpyDataset({"x": np.asfortranarray(images)})) == saved
    images[[5001, 5002]] = images[[5002, 5001]]
    assert changed(saved, NumpyDataset({"x": images}))


def test_little_of_a_huge_array_is_read():
    class Huge:
        shape, dtype, read = (100_000, 224, 224, 3), np.dtype("uint8"), []

        def __array__(self):
            raise AssertionError("It does not fit in memory.")

        def __len__(self):
            return self.shape[0]

        def __getitem__(self, index):
            part = np.broadcast_to(np.uint8(1), self.shape)[index]
            self.read.append(part.size)
            return part

    assert fingerprint(Rows(Huge()))["attribute rows"] != VARIES
    assert 0 < sum(Huge.read) < 2**24


class Noisy(Rows):
    def __init__(self, draw):
        super().__init__(np.arange(20))
        self.draw, self.rng, self.plain = draw, np.random.default_rng(), random.Random()
        self.calls, self.visits, self.held, self.seen, self.count = 0, np.zeros(20), [None] * 20, [], Counter()

    def __getitem__(self, index):
        self.calls += 1
        self.visits[index] += 1
        self.count[index] += 1
        self.seen.append(index)
        return {"x": self.draw(self, index), "y": self.rows[index]}

    def remembered(self, index):
        if self.held[index] is None:
            self.held[index] = np.random.random()
        return self.held[index]


class Remembering(Noisy):
    def __getitem__(self, index):
        return {**super().__getitem__(index), "x": self.remembered(index)}


DRAWS = {
    "numpy": lambda data, index: np.random.random(),
    "python": lambda data, index: random.random(),
    "torch": lambda data, index: pytest.importorskip("torch").rand(1),
    "own": lambda data, index: data.rng.random() + data.plain.random(),
    "fresh": lambda data, index: np.random.default_rng().random(),
    "calls": lambda data, index: data.calls,
    "visits": lambda data, index: data.visits[index],
    "cached": lambda data, index: 0,
}


@pytest.mark.parametrize("kind", DRAWS)
def test_draws_caches_and_counters_change_nothing_and_keep_no_mark(kind):
    torch = pytest.importorskip("torch")
    used, fresh = ((Remembering if kind == "cached" else Noisy)(DRAWS[kind]) for _ in range(2))
    for index in range(20):
        used[index]

    def marks():
        states = [random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]]
        own = [fresh.rng.bit_generator.state, fresh.plain.getstate(), fresh.calls, fresh.visits.tolist()]
        return [*states, torch.get_rng_state().tolist(), *own, list(fresh.held), list(fresh.seen), dict(fresh.count)]

    before, facts = marks(), fingerprint(fresh)
    assert marks() == before
    assert facts["'x' of sample -1"] == VARIES != facts["'y' of sample -1"]
    assert not changed(facts, used)
    counted = dict(used.count)
    fingerprint(used)
    assert used.count == counted


def test_a_rare_draw_of_an_unseeded_generator_gives_the_same_facts_each_time():
    found = [fingerprint(Noisy(lambda data, index: data.rng.random() < 0.1)) for _ in range(20)]
    assert found == found[:1] * 20


def test_only_the_last_samples_are_read_and_one_that_raises_is_passed_over():
    read = []

    class Computed:
        __slots__ = ("broken", "scale")

        def __init__(self, scale, broken=None):
            self.scale, self.broken = scale, broken

        def __len__(self):
            return 50

        def __getitem__(self, index):
            read.append(index)
            if index == self.broken:
                raise OSError("The disk is away.")
            return index * self.scale, 0

    saved = fingerprint(Computed(1))
    assert Counter(read) == dict.fromkeys(range(42, 50), 2)
    assert not changed(saved, Computed(1, broken=47))
    assert len(changed(saved, Computed(2, broken=47))) == 7


def test_a_stream_is_described_without_reading_it():
    class Shards(torch_data().IterableDataset):
        def __init__(self, rows):
            self.rows, self.order = rows, [0, 1, 2]

        def __iter__(self):
            random.shuffle(self.order)
            raise AssertionError("It was read.")

    items = ({"x": number} for number in range(5))
    assert fingerprint(items) == {"class": "generator"}
    assert changed(GeneratorDataset(items, 2), GeneratorDataset(items, 3)) == {"samples_per_epoch"}
    assert fingerprint(Rows(GeneratorDataset(items, 2)))["rows"] == "2"
    drawing = Noisy(lambda data, index: next(data.items))
    drawing.items = items
    assert fingerprint(torch_data().Subset(drawing, [0, 1]))["rows"] == "2"
    assert next(items) == {"x": 0}
    shuffled = Shards([1, 2])
    shuffled.order.reverse()
    assert not changed(Shards([1, 2]), shuffled)
    assert changed(torch_data().DataLoader(Shards([1, 2])), torch_data().DataLoader(Shards([2, 1])))


def test_a_loader_counts_by_its_batches_and_not_by_its_workers():
    def loader(**options):
        return torch_data().DataLoader(tensors(range(20)), **{"batch_size": 4, **options})

    assert fingerprint(loader()) == fingerprint(loader(num_workers=1))
    assert changed(loader(), loader(batch_size=5)) == {"batch_size"}
    assert changed(loader(), loader(drop_last=True)) == {"drop_last"}
    assert changed(loader(), loader(shuffle=True)) == {"sampler"}


def test_tf_data_counts_by_its_length():
    tf = pytest.importorskip("tensorflow")
    data = tf.data.Dataset.from_tensor_slices({"x": np.arange(20)})
    assert not changed(data.batch(4), data.batch(4).prefetch(2))
    assert changed(data.batch(4), data.batch(5)) == {"items"}
    assert changed(Rows(tf.range(20)), Rows(tf.constant([1, 0, *range(2, 20)]))) == {"attribute rows"}


SCRIPT = """
import json
from fe.dataset._fingerprint import fingerprint

class Tagged:
    def __init__(self):
        self.tags = [{"cat", "dog", str(n)} for n in range(20)]
        self.marks = [object() for _ in self.tags]
        self.sizes = {name: len(name) for name in set().union(*self.tags)}
        self.class_to_idx = {name: int(name == "dog") for name in {"cat", "dog"}}
    def __len__(self):
        return 20
    def __getitem__(self, index):
        return {"x": self.tags[index], "y": dict.fromkeys(self.tags[index]), "z": self}

print(json.dumps(fingerprint(Tagged())))
"""


def test_every_process_finds_the_same_facts():
    first, second = (
        json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], env={**os.environ, "PYTHONHASHSEED": seed}))
        for seed in "12"
    )
    assert first == second
    assert first["class names"] == "['cat', 'dog']"
    assert VARIES not in first.values()
