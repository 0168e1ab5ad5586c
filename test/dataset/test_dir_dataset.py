import os
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from fe import DataError
from fe.dataset import CombinedDataset, DirDataset, LabeledDirDataset, SiameseDirDataset
from fe.dataset._adapt import check_compatible


@pytest.fixture
def tree(tmp_path):
    def tree(names, root="root"):
        for name in names.split():
            path = tmp_path / root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        return tmp_path / root

    return tree


def names(dataset):
    return [os.path.basename(path) for path in dataset["x"]]


def folder(path):
    return Path(path).parent.name


def test_listing(tree):
    root = tree("b.PNG a.jpg notes.txt sub/c.png Desktop.ini @eaDir/t.jpg ~$notes.txt .git/d.png")
    assert names(DirDataset(root)) == ["a.jpg", "b.PNG", "notes.txt", "c.png"]
    assert names(DirDataset(root, file_extension=["*.png", "JPG"], recursive_search=False)) == ["a.jpg", "b.PNG"]


def test_links_are_followed_but_not_in_circles(tree):
    root = tree("cat/a.jpg")
    (root / "dog").symlink_to(tree("b.jpg", "elsewhere"))
    (root / "cat" / "up").symlink_to(root)
    assert LabeledDirDataset(root).mapping == {"cat": 0, "dog": 1}


def test_paths_outlast_a_change_of_directory(tree, monkeypatch):
    root = tree("cat/a.jpg dog/b.jpg")
    monkeypatch.chdir(root)
    part = LabeledDirDataset(".").split([1])
    assert part.__fe_describe__(0) == part[0]["x"] == str(root.resolve() / "dog" / "b.jpg")
    assert part.summary().class_names == {"cat": 0, "dog": 1}


def test_nested_classes_and_accents(tree):
    root = tree(f"bird/owl/a.jpg bird/tit/b.jpg {unicodedata.normalize('NFD', 'bär')}/c.jpg")
    assert LabeledDirDataset(root).mapping == {"bird/owl": 0, "bird/tit": 1, "bär": 2}
    assert LabeledDirDataset(root, label_mapping={"bird": 5, "bär": 7})["y"] == [7, 5, 5]


def test_loose_files_are_left_out_aloud(tree):
    with pytest.warns(UserWarning, match="README"):
        assert names(LabeledDirDataset(tree("README cat/a.jpg"))) == ["a.jpg"]


def test_refusals(tree):
    root = tree("cats/a.jpg")
    for call, message in [
        (lambda: DirDataset(root / "cat"), "Did you mean 'cats'"),
        (lambda: DirDataset(root / "cats/a.jpg"), "is a file"),
        (lambda: DirDataset(root, file_extension=".png"), r"end in \['.jpg'\]"),
        (lambda: DirDataset(root, recursive_search=False), "recursive_search=True"),
        (lambda: LabeledDirDataset(root / "cats"), "use DirDataset"),
        (lambda: LabeledDirDataset(root, label_mapping={"cat": 0}), "Did you mean 'cat'"),
        (lambda: LabeledDirDataset(root, label_key="x"), "its own name"),
        (lambda: SiameseDirDataset(root), "two classes"),
        (lambda: SiameseDirDataset(root, percent_matching_data=50), "from 0 to 1"),
    ]:
        with pytest.raises((OSError, ValueError), match=message):
            call()


def test_label_mappings_must_agree(tree):
    train = LabeledDirDataset(tree("cat/a dog/b fox/c", "train"))
    check_compatible(train, LabeledDirDataset(tree("cat/a dog/b", "prefix")), "eval_data")
    check_compatible(train, LabeledDirDataset(tree("kitten/a", "alias"), label_mapping={"kitten": 0}), "eval_data")
    for other in (LabeledDirDataset(tree("cat/a fox/c", "gap")), LabeledDirDataset(tree("Cat/a", "renamed"))):
        for first in (train, CombinedDataset([train, train])):
            with pytest.raises(DataError, match="eval_data.*dog.*label_mapping"):
                check_compatible(first, other, "eval_data")
        with pytest.raises(DataError, match="label_mapping"):
            CombinedDataset([train, other])


class TestSiamese:
    @pytest.fixture
    def pairs(self, tree):
        root = tree(" ".join(f"c{group}/{number}.png" for group in range(6) for number in range(2 + group)))
        return lambda **options: SiameseDirDataset(root, **options)

    def test_labels_tell_the_truth(self, pairs):
        np.random.seed(0)
        data = pairs(percent_matching_data=0.25)
        samples = [data[index % len(data)] for index in range(2000)]
        assert all(s["y"] == (folder(s["x_a"]) == folder(s["x_b"])) and s["x_a"] != s["x_b"] for s in samples)
        assert len({s["x_a"] for s in samples}) == len({s["x_b"] for s in samples}) == len(data) == 27
        assert np.mean([s["y"] for s in samples]) == pytest.approx(0.25, abs=0.03)

    def test_split_moves_whole_classes_and_is_restored(self, pairs):
        def classes(data):
            return {folder(sample[key]) for sample in data for key in ("x_a", "x_b")}

        data, resumed = pairs(), pairs().split(0.5, seed=0)
        part = data.split(0.5, seed=2)
        assert len(classes(part)) == len(classes(data)) == 3 and not classes(part) & classes(data)
        assert classes(resumed) != classes(part)
        resumed.load_state_dict(part.state_dict())
        assert (len(resumed), classes(resumed)) == (len(part), classes(part))
        with pytest.raises(DataError, match="two classes"):
            data.split(1)

    def test_one_shot_trial(self, pairs):
        queries, candidates = pairs().one_shot_trial(4)
        assert queries == queries[:1] * 4 and queries[0] != candidates[0]
        assert folder(queries[0]) == folder(candidates[0]) and len(set(map(folder, candidates))) == 4
        with pytest.raises(ValueError, match="has 6"):
            pairs().one_shot_trial(7)
