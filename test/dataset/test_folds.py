import numpy as np
import pytest
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

import fe
from fe.dataset import (
    BatchDataset,
    CombinedDataset,
    ExtendDataset,
    FEDataset,
    GeneratorDataset,
    NumpyDataset,
    SiameseDirDataset,
)


def visits(count=200, seed=0, first=0):
    rng = np.random.default_rng(seed)
    classes, patients = rng.choice(3, count, p=[0.7, 0.2, 0.1]), rng.integers(0, count // 4, count)
    return NumpyDataset({"id": first + np.arange(count), "y": classes, "patient": patients})


class Computed(FEDataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return {"id": index, "y": index % 2, "patient": f"p{index // 2}"}


def column(dataset, key):
    return [dataset[index][key] for index in range(len(dataset))]


@pytest.mark.parametrize(
    "options", [{}, {"stratify": "y"}, {"group": "patient"}, {"group": "patient", "stratify": "y"}]
)
@pytest.mark.parametrize(
    "make", [visits, Computed, lambda: CombinedDataset([visits(40), visits(40, 1, 40)]), lambda: visits().split(0.5)]
)
def test_each_sample_is_held_out_once_and_the_data_set_stays(make, options):
    dataset = make()
    ids, before = column(dataset, "id"), repr(dataset.summary())
    folds = dataset.folds(4, **options)
    assert sorted(one for _, held in folds for one in column(held, "id")) == ids
    for train, held in folds:
        assert type(train).__name__ == type(held).__name__ == type(dataset).__name__
        assert sorted(column(train, "id") + column(held, "id")) == ids
        assert "group" not in options or not set(column(train, "patient")) & set(column(held, "patient"))
    assert (column(dataset, "id"), repr(dataset.summary())) == (ids, before)


@pytest.mark.parametrize("seed", range(5))
def test_classes_are_as_even_as_in_scikit_learn(seed):
    data = visits(303, seed)
    y, patients = data["y"], data["patient"]

    def counts(parts):
        return np.array([np.bincount(y[rows], minlength=3) for rows in parts])

    ours = counts(held["id"] for _, held in data.folds(5, stratify="y", seed=seed))
    theirs = counts(rows for _, rows in StratifiedKFold(5).split(y, y))
    np.testing.assert_array_equal(np.sort(ours, 0), np.sort(theirs, 0))
    assert np.ptp(ours.sum(1)) <= 1
    ours = counts(held["id"] for _, held in data.folds(5, stratify="y", group="patient", seed=seed))
    theirs = counts(rows for _, rows in StratifiedGroupKFold(5).split(y, y, patients))
    assert ours.std(0).sum() <= theirs.std(0).sum() + 1


@pytest.mark.parametrize("group", [None, "patient"])
def test_only_the_given_seed_decides_the_folds(group):
    def held(**options):
        return [part["id"].tolist() for _, part in visits().folds(3, group=group, **options)]

    first = held()
    fe.enable_deterministic(7)
    assert held() == held() == held(seed=0) == first != held(seed=1)


def test_writing_to_a_fold_changes_no_other():
    data = visits(20)
    data["z"] = np.zeros(20)
    (train, held), (other, _) = data.folds(2)
    held[0]["z"] = data[int(train["id"][0])]["z"] = 1.0
    assert (train["z"].sum(), other["z"].sum(), data["z"].sum()) == (0, 0, 1)


def test_a_group_stays_whole_across_the_data_sets_of_a_batch_dataset():
    batches = BatchDataset([visits(80), visits(60, 1, 80)], [2, 2])
    folds = batches.folds(3, group="patient")
    assert sorted(np.concatenate([part["id"] for _, held in folds for part in held.datasets])) == list(range(140))
    for pair in folds:
        train, held = ({*side.datasets[0]["patient"], *side.datasets[1]["patient"]} for side in pair)
        assert not train & held
    assert list(map(len, batches.datasets)) == [80, 60]


def test_so_it_does_in_a_split():
    batches = BatchDataset([visits(200), visits(160, 1, 200)], [2, 2])
    sides = [*batches.split(0.2, 0.3, group="patient"), batches]
    ids, patients = (
        [np.concatenate([one[key] for one in side.datasets]) for side in sides] for key in ("id", "patient")
    )
    assert sorted(np.concatenate(ids)) == list(range(360))
    assert sum(len(set(own)) for own in patients) == len(set(np.concatenate(patients)))
    np.testing.assert_allclose(list(map(len, ids)), [72, 108, 180], atol=8)


def test_pairs_are_folded_by_whole_classes(tmp_path):
    for name in "abcdef":
        (tmp_path / name).mkdir()
        for number in range(2):
            (tmp_path / name / f"{number}.png").write_bytes(b"x")
    data = SiameseDirDataset(tmp_path)
    assert [(len(train), len(held)) for train, held in data.folds(3)] == [(8, 4)] * 3
    assert len(data) == 12


def test_a_fold_names_itself_and_refuses_the_state_of_another():
    folds = visits().folds(4, group="patient")
    assert "the held-out part of fold 2 of folds(4, seed=0, group='patient')" in repr(folds[1][1].summary())
    with pytest.raises(ValueError, match="fold 1 of 4"):
        folds[1][0].load_state_dict(folds[0][0].state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: visits().folds(1), "count"),
        (lambda: visits(8).folds(9), "at least 9 samples"),
        (lambda: visits().folds(4, group="y"), "too few distinct values"),
        (lambda: visits().folds(group="patent"), "patient"),
        (lambda: ExtendDataset(visits(), 500).folds(), "then extend"),
        (lambda: GeneratorDataset(iter([{"x": 1}]), 9).folds(), "not a GeneratorDataset"),
    ],
)
def test_impossible_folds_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("spell", [lambda patient: f" {patient} ", float, int])
def test_a_patient_is_the_same_however_the_id_is_typed(spell):
    def table(ids):
        return NumpyDataset({"patient": ids})

    def patients(*parts):
        return {int(patient) for part in parts for patient in part["patient"]}

    texts, others = list(map(str, range(1, 13))), list(map(spell, range(12, 0, -1)))
    for train, held in table(np.array(texts + others, object)).folds(3, group="patient"):
        assert not patients(train) & patients(held)
    both = BatchDataset([table(texts), table(others)], [1, 1])
    assert not patients(*both.split(0.3, group="patient").datasets) & patients(*both.datasets)
