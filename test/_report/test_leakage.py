import io
import shutil

import numpy as np
import pytest
from chained import fe_says
from PIL import Image
from reported import record, rows, run

from fe._report.copies import find_copies, sketch
from fe._report.data import scan_data
from fe._report.hashes import FileHashes
from fe._report.leakage import find_leakage
from fe._report.leakage_pages import leakage_badge
from fe.op.numpyop import LambdaOp
from fe.trace.io import Traceability


def leakage_of(train, test, groups=()):
    train, test = (one if isinstance(one, dict) else {"x": one} for one in (train, test))
    return find_leakage(scan_data(run([], train, None, test).system, groups, None, FileHashes()))


def counts(leakage):
    return [(finding["kind"], finding["samples"]) for finding in leakage["findings"]]


def photo(seed, size=(96, 64)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype="uint8")
    return Image.fromarray(coarse).resize((96, 64), Image.BICUBIC).resize(size, Image.LANCZOS)


def series(folder, contents):
    for number, content in enumerate(contents):
        (folder / f"scan{number}/inner").mkdir(parents=True)
        np.save(folder / f"scan{number}/inner/slice{number}.npy", np.full(3, content, "f4"))
    return [str(folder / f"scan{number}") for number in range(len(contents))]


@pytest.mark.parametrize("relative", [False, True])
def test_a_folder_counts_by_its_files(tmp_path, monkeypatch, relative):
    monkeypatch.chdir(tmp_path)
    paths = series(tmp_path.relative_to(tmp_path) if relative else tmp_path, [0, 1, 2, 3, 1])
    (tmp_path / "scan4/.DS_Store").write_text("Not data.")
    assert counts(leakage_of(paths[:3], paths[3:])) == [("identical", 1)]
    leakage = leakage_of(paths[:2], paths[2:4])
    assert (leakage["findings"], leakage["compared"]) == ([], [["train", "test"]])


def test_verify_notices_a_file_that_was_added_to_a_samples_folder(tmp_path):
    data = {"path": series(tmp_path, range(4)), "y": rows(4)["y"]}
    estimator = run([Traceability(tmp_path / "out")], data)
    estimator.pipeline.ops = [LambdaOp(lambda path: np.load(f"{path}/inner/slice{path[-1]}.npy"), "path", "x")]
    estimator.fit(verbose=0)
    assert "data: 4 of 4" in fe_says("verify", tmp_path / "out")[1]
    added = shutil.copy(tmp_path / "scan0/inner/slice0.npy", tmp_path / "scan1")
    code, text = fe_says("verify", tmp_path / "out")
    assert (code, f"{added}: added" in text) == (1, True)


@pytest.mark.parametrize("form", ["{}.npy", "scans/patient {}", "ISIC_00{}", "left eye {}.PNG", "s3://bucket/{}", None])
def test_names_that_lead_to_no_file_are_not_called_checked(form):
    names = [form.format(number) if form else number for number in range(8)]
    leakage = leakage_of(names[:5], names[5:])
    assert (leakage["compared"], "only its values were compared" in leakage["reasons"][0]) == ([], True)


def test_sentences_and_categories_are_content():
    train = {"x": [f"This film was number {number} of a dull series." for number in range(8)]}
    assert leakage_of(train, {"x": ["Good, and/or long.", "I would not see it again."]})["unchecked"] == []
    assert leakage_of(["red", "blue"] * 4, ["green"] * 4)["unchecked"] == []


@pytest.mark.parametrize(("content", "reason"), [(None, "files that were not found"), (b"junk", "cannot be decoded")])
def test_one_file_that_cannot_be_read_is_not_called_checked(tmp_path, content, reason):
    paths = [tmp_path / f"{number}.png" for number in range(6)]
    for number, path in enumerate(paths[:5]):
        photo(number).save(path)
    if content:
        paths[5].write_bytes(content)
    leakage = leakage_of(list(map(str, paths[:3])), list(map(str, paths[3:])))
    assert (leakage["compared"], reason in leakage["reasons"][0]) == ([], True)


def test_resized_and_re_encoded_files_are_found_and_others_are_not(tmp_path):
    made = {f"{number}.png": photo(number) for number in range(12)}
    made |= {"small.png": photo(1, (48, 32)), "square.jpg": photo(2, (200, 200)), "gray.bmp": photo(3).convert("L")}
    made |= {"same.png": photo(4), "black.png": Image.new("L", (32, 32))}
    for name, image in made.items():
        image.save(tmp_path / name)
    paths = [str(tmp_path / name) for name in made]
    leakage = leakage_of(paths[:8], paths[8:])
    assert counts(leakage) == [("identical", 1), ("similar", 3)]
    assert leakage["findings"][1]["examples"] == [f"test[{4 + n}] ~ train[{1 + n}]" for n in range(3)]


def test_copies_are_found_among_arrays_of_another_size_type_and_layout():
    train = np.stack([photo(seed) for seed in range(30)])
    test = np.stack([photo(seed, (40, 40)) for seed in (7, 40, 41)]).transpose(0, 3, 1, 2) / 255
    assert leakage_of(train, test)["findings"][0]["examples"] == ["test[0] ~ train[7]"]


def test_among_images_that_all_look_alike_only_the_copy_is_one():
    organ = np.asarray(photo(0).convert("L"), "f4") * 0.9
    scans = [(organ + 0.07 * np.asarray(photo(seed).convert("L"))).astype("uint8") for seed in range(1, 300)]
    Image.fromarray(scans[5]).save(file := io.BytesIO(), "JPEG", quality=90)
    others = [Image.open(file), *scans[200:]]
    found = find_copies(*(np.stack([sketch(image) for image in some]) for some in (scans[:200], others)))
    assert found.tolist() == [5] + [-1] * 99


def test_a_group_key_that_one_data_set_lacks_is_refused(tmp_path):
    train, test = rows(patient=list(range(16))), rows(4, 1, patient_id=list(range(4)))
    with pytest.raises(ValueError, match="group='patient'.*the test data has no such key.*patient_id"):
        run([Traceability(tmp_path, group="patient")], train, None, test).fit(verbose=0)


def test_groups_that_are_not_known_are_not_called_checked():
    train = rows(4, group=list("abcd"))
    assert "lacks the group key 'group'" in leakage_of(train, rows(2, 1))["reasons"][0]
    assert "missing from 1 of the test" in leakage_of(train, rows(2, 1, group=["e", None]))["reasons"][0]


def test_the_first_page_goes_by_the_data_of_later_tests_too(tmp_path):
    run([Traceability(tmp_path)], rows(), rows(4, 1)).fit(verbose=0)
    assert leakage_badge(record(tmp_path)).text == "None found"
    run([Traceability(tmp_path)], rows(4, 3), None, rows(4, 2)).test(verbose=0)
    assert leakage_badge(record(tmp_path)).text == "Not fully checked"
    with pytest.warns(UserWarning, match="leakage"):
        run([Traceability(tmp_path)], rows(), None, rows()).test(verbose=0)
    assert leakage_badge(record(tmp_path)).text == "Found"
