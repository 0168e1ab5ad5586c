"""Each loader, on small files in the published format that are served from loopback."""

import errno
import functools
import gzip
import hashlib
import http.server
import io
import itertools
import json
import os
import pickle
import socket
import struct
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

from fe import DataError
from fe.dataset import data

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
DIGITS = IMAGES[:, :28, :28, 0]
LABELS = np.array([3, 1, 4, 1, 5, 9], np.uint8)
ARGUMENTS = {"horse2zebra": (2,), "imdb_review": (10, 100), "medmnist": ("pathmnist",)}
DOWNLOADED = [
    *("mnist", "fashion_mnist", "cifar10", "cifar100", "cifair10", "cifair100", "svhn_cropped", "medmnist"),
    *("imdb_review", "omniglot", "horse2zebra", "montgomery", "shakespeare", "penn_treebank", "mscoco"),
]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files.get(self.path[1:])
        self.server.requests += 1
        if content is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content) + self.server.withheld))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Every loader points at a loopback port on which nothing listens."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(data.fashion_mnist, "_DEBIAN", tmp_path / "debian")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for module in map(functools.partial(getattr, data), DOWNLOADED):
            files = [
                file._replace(url=f"http://127.0.0.1:{closed.getsockname()[1]}/{file.name}") for file in module._FILES
            ]
            monkeypatch.setattr(module, "_FILES", files)
        yield


@pytest.fixture
def serve(monkeypatch):
    """Publish a loader's files, in order. Where it expects a checksum, it gets that of the small file."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests, server.withheld = {}, 0, 0
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def serve(module, *contents):
        files = []
        for file, content in zip(module._FILES, contents, strict=False):
            server.files[file.name] = content
            algorithm = file.checksum and file.checksum.partition(":")[0]
            checksum = algorithm and f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"
            files.append(file._replace(url=f"http://127.0.0.1:{server.server_port}/{file.name}", checksum=checksum))
        monkeypatch.setattr(module, "_FILES", files)
        return server

    yield serve
    server.shutdown()
    server.server_close()


def cached():
    root = Path(os.environ["FE_DATA_DIR"])
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def npz(**arrays):
    return written(lambda file: np.savez_compressed(file, **arrays))


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files, link=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            if link:
                member.type, member.linkname = tarfile.SYMTYPE, link
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def python2_batch(images, **labels):
    """A CIFAR batch as Python 2 pickled it: byte strings without a type of their own, and NumPy's old module names."""

    def text(content):
        return b"T" + struct.pack("<I", len(content)) + content

    rows = images.transpose(0, 3, 1, 2).tobytes()
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    array += b"(K\x01K" + bytes([len(images)]) + b"M\x00\x0c\x86" + dtype + b"\x89" + text(rows) + b"tb"
    lists = [text(key.encode()) + b"](" + b"".join(b"K" + bytes([n]) for n in labels[key]) + b"e" for key in labels]
    return b"\x80\x02}(" + text(b"data") + array + b"".join(lists) + b"u."


def python3_batch(protocol, images, **labels):
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(len(images), -1)} | {k: list(v) for k, v in labels.items()}
    return pickle.dumps({key.encode(): value for key, value in batch.items()}, protocol)


def assert_holds(dataset, x, y, keys="xy"):
    np.testing.assert_array_equal(dataset[keys[0]], x, strict=True)
    np.testing.assert_array_equal(dataset[keys[1]], y, strict=True)


MNIST = npz(x_train=DIGITS[:4], y_train=LABELS[:4], x_test=DIGITS[4:], y_test=LABELS[4:])
IDX = [idx(array) for array in (DIGITS[:4], LABELS[:4], DIGITS[4:], LABELS[4:])]


class TestDownloads:
    def test_a_file_is_fetched_once(self, serve, capsys):
        server = serve(data.mnist, MNIST)
        for _ in range(2):
            train, test = data.mnist.load_data("a", "b")
        assert_holds(train, DIGITS[:4], LABELS[:4], "ab")
        assert_holds(test, DIGITS[4:], LABELS[4:], "ab")
        assert (server.requests, cached()) == (1, ["mnist/mnist.npz"])
        assert "Downloading mnist.npz" in capsys.readouterr().err

    @pytest.mark.parametrize("name", DOWNLOADED)
    def test_offline_it_says_which_files_go_where(self, name, tmp_path):
        module = getattr(data, name)
        with pytest.raises(ConnectionError) as error:
            module.load_data(*ARGUMENTS.get(name, ()), root_dir=tmp_path)
        assert str(tmp_path / name) in str(error.value)
        assert all(file.url in str(error.value) for file in module._FILES[: 1 if name == "medmnist" else None])

    def test_a_wrong_checksum_keeps_nothing(self, serve):
        serve(data.mnist, MNIST).files["mnist.npz"] = MNIST[:-1]
        with pytest.raises(DataError, match="sha256 checksum is"):
            data.mnist.load_data()
        assert not cached()

    def test_without_a_checksum_a_bad_download_keeps_nothing(self, serve):
        server = serve(data.shakespeare, b"To be")
        server.withheld = 10
        with pytest.raises(ConnectionError):
            data.shakespeare.load_data()
        server.withheld = 0
        for content, message in [(b"<!DOCTYPE html>Sign in", "web page"), (b"", "empty"), (None, "status 404")]:
            server.files["shakespeare.txt"] = content
            with pytest.raises((DataError, ConnectionError), match=message):
                data.shakespeare.load_data()
        assert not cached()

    @pytest.mark.parametrize("entry", ["../../outside", "a/../../../outside", "..\\..\\outside", "{root}/outside"])
    @pytest.mark.parametrize(("name", "pack"), [("cifar10", tarred), ("cifair10", zipped)])
    def test_an_archive_stays_in_its_folder(self, serve, name, pack, entry):
        module = getattr(data, name)
        serve(module, pack({entry.format(root=os.environ["FE_DATA_DIR"]): b"x"}))
        with pytest.raises(DataError, match="leads outside"):
            module.load_data()
        assert cached() == [f"{name}/{module._FILES[0].name}"]

    def test_links_and_wrong_archives_are_refused(self, serve, tmp_path):
        serve(data.cifar10, tarred({"cifar-10-batches-py/data_batch_1": b""}, link=str(tmp_path)))
        with pytest.raises(DataError, match="is a link"):
            data.cifar10.load_data()
        serve(data.cifair10, zipped({"other/file": b""}))
        with pytest.raises(DataError, match="no folder ciFAIR-10"):
            data.cifair10.load_data()

    def test_pickles_cannot_run_code(self, serve, tmp_path):
        class MakesFolder:
            def __reduce__(self):
                return os.mkdir, (str(tmp_path / "made"),)

        serve(data.cifair100, zipped({"ciFAIR-100/train": pickle.dumps(MakesFolder())}))
        serve(data.imdb_review, npz(x_train=np.array([MakesFolder()])))
        for load in (data.cifair100.load_data, lambda: data.imdb_review.load_data(10, 10)):
            with pytest.raises(DataError, match="mkdir, and only arrays"):
                load()
        assert not (tmp_path / "made").exists()


class TestMnist:
    @pytest.mark.parametrize("place", ["root", "root/fashion_mnist", "debian"])
    @pytest.mark.parametrize("form", ["gz", "plain", "dotted"])
    def test_idx_files_that_are_there(self, tmp_path, place, form):
        (tmp_path / place).mkdir(parents=True)
        for file, content in zip(data.fashion_mnist._FILES, IDX, strict=True):
            name = {"gz": file.name, "plain": file.name[:-3], "dotted": file.name[:-3].replace("-idx", ".idx")}[form]
            (tmp_path / place / name).write_bytes(gzip.compress(content) if form == "gz" else content)
        assert_holds(data.fashion_mnist.load_data(root_dir=tmp_path / "root")[1], DIGITS[4:], LABELS[4:])

    def test_fashion_mnist_is_downloaded(self, serve):
        serve(data.fashion_mnist, *map(gzip.compress, IDX))
        assert_holds(data.fashion_mnist.load_data()[0], DIGITS[:4], LABELS[:4])

    def test_a_damaged_file_is_named_and_kept(self, serve, tmp_path):
        (tmp_path / "mnist.npz").write_bytes(MNIST[:-30])
        with pytest.raises(DataError, match=r"mnist.npz is damaged"):
            data.mnist.load_data(root_dir=tmp_path)
        assert (tmp_path / "mnist.npz").read_bytes() == MNIST[:-30]
        serve(data.fashion_mnist, IDX[0][:-1], *IDX[1:])
        with pytest.raises(DataError, match="train-images.*header promises"):
            data.fashion_mnist.load_data()

    def test_a_folder_in_place_of_a_key(self, tmp_path):
        with pytest.raises(TypeError, match="root_dir="):
            data.mnist.load_data(tmp_path)

    def test_debians_package(self, monkeypatch):
        if not (debian := Path("/usr/share/datasets/fashion-mnist")).is_dir():
            pytest.skip("needs the Debian package dataset-fashion-mnist")
        monkeypatch.setattr(data.fashion_mnist, "_DEBIAN", debian)
        train, test = data.fashion_mnist.load_data()
        assert (train[0]["x"].shape, len(test)) == ((28, 28), 10_000)
        assert train.summary().keys["y"].class_counts == dict.fromkeys(range(10), 6000)


def test_scikit_learns_data():
    from sklearn.datasets import load_breast_cancer, load_digits

    x, y = load_digits(return_X_y=True)
    assert_holds(data.skl_digits.load_data(), x.reshape(-1, 8, 8), y)
    train, held = data.breast_cancer.load_data()
    x, y = load_breast_cancer(return_X_y=True)
    assert_holds(held, *(array[np.random.RandomState(42).permutation(569)[:114]] for array in (x.astype("f4"), y)))
    assert len(train) == 455


@pytest.mark.parametrize(
    "batch", [python2_batch, *(functools.partial(python3_batch, protocol) for protocol in (2, 4, 5))]
)
@pytest.mark.parametrize(("name", "pack"), [("cifar10", tarred), ("cifair10", zipped)])
def test_cifar_10(serve, name, pack, batch):
    module = getattr(data, name)
    names = [f"{module._FILES[0].folder}/{part}" for part in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]]
    serve(module, pack({name: batch(IMAGES[n : n + 1], labels=LABELS[n : n + 1]) for n, name in enumerate(names)}))
    train, test = module.load_data()
    assert_holds(train, IMAGES[:5], LABELS[:5])
    assert_holds(test, IMAGES[5:], LABELS[5:])
    if name == "cifar10":
        assert_holds(module.load_data(channels_last=False)[1], IMAGES[5:].transpose(0, 3, 1, 2), LABELS[5:])


@pytest.mark.parametrize(("name", "pack", "dtype"), [("cifar100", tarred, "int64"), ("cifair100", zipped, "uint8")])
def test_cifar_100(serve, name, pack, dtype):
    module, fine, coarse = getattr(data, name), LABELS.astype(dtype) * 10, LABELS.astype(dtype)
    parts = {"train": slice(4), "test": slice(4, None)}
    batches = {
        part: python2_batch(IMAGES[r], fine_labels=fine[r], coarse_labels=coarse[r]) for part, r in parts.items()
    }
    serve(module, pack({f"{module._FILES[0].folder}/{part}": batch for part, batch in batches.items()}))
    assert_holds(module.load_data()[0], IMAGES[:4], fine[:4])
    assert_holds(module.load_data(label_mode="coarse")[1], IMAGES[4:], coarse[4:])
    with pytest.raises(ValueError, match="Did you mean 'coarse'"):
        module.load_data(label_mode="course")


def test_svhn(serve):
    from scipy.io import savemat

    labels = np.array([[10], [1], [9], [10], [2], [3]], np.uint8)
    arrays = [{"X": np.stack(IMAGES[rows], -1), "y": labels[rows]} for rows in (slice(4), slice(4, None))]
    serve(data.svhn_cropped, *(written(functools.partial(savemat, mdict=part)) for part in arrays))
    train, test = data.svhn_cropped.load_data()
    assert_holds(train, IMAGES[:4], np.array([[0], [1], [9], [0]], np.uint8))
    assert_holds(test, IMAGES[4:], labels[4:])


def test_medmnist(serve):
    parts = {"train": slice(3), "val": slice(3, 5), "test": slice(5, 6)}
    arrays = {
        f"{s}_{kind}": v[r] for s, r in parts.items() for kind, v in [("images", DIGITS), ("labels", LABELS[:, None])]
    }
    serve(data.medmnist, npz(**arrays))
    for dataset, rows in zip(data.medmnist.load_data("PathMNIST"), parts.values(), strict=True):
        assert_holds(dataset, DIGITS[rows], LABELS[rows, None])
    with pytest.raises(ValueError, match="Did you mean 'organamnist'"):
        data.medmnist.load_data("organ_a_mnist")


def test_imdb_equals_keras(serve, monkeypatch):
    keras = pytest.importorskip("keras")
    rng = np.random.default_rng(0)
    x = np.array([rng.integers(1, 30, length).tolist() for length in rng.integers(1, 12, 60)], object)
    y = rng.integers(0, 2, 60)
    serve(data.imdb_review, npz(x_train=x[:35], y_train=y[:35], x_test=x[35:], y_test=y[35:]))
    ours = data.imdb_review.load_data(8, 20)
    path = Path(os.environ["FE_DATA_DIR"], "imdb_review", "imdb.npz")
    monkeypatch.setitem(keras.datasets.imdb.load_data.__globals__, "get_file", lambda *args, **kwargs: path)
    for dataset, (x, y) in zip(ours, keras.datasets.imdb.load_data(maxlen=8, num_words=20), strict=True):
        assert_holds(dataset, keras.utils.pad_sequences(x, 8, "int64", padding="post"), y)


def test_omniglot(serve):
    def alphabets(folder, *names):
        return zipped({f"{folder}/{name}/character0{c}/{n}.png": b"" for name in names for c in "12" for n in "abc"})

    serve(data.omniglot, alphabets("images_background", "Greek", "Latin"), alphabets("images_evaluation", "Tibetan"))
    train, held = data.omniglot.load_data()
    assert (len(train), len(train.mapping), list(held.mapping)) == (
        12,
        4,
        ["Tibetan/character01", "Tibetan/character02"],
    )
    assert all(Path(pair["x_b"]).is_file() for pair in held)


def test_horse2zebra(serve):
    import fe

    counts = {"trainA": 4, "trainB": 6, "testA": 2, "testB": 2}
    serve(
        data.horse2zebra, zipped({f"horse2zebra/{name}/{n}.jpg": b"" for name in counts for n in range(counts[name])})
    )
    for dataset, split in zip(data.horse2zebra.load_data(2), ("train", "test"), strict=True):
        batch = fe.Pipeline(train_data=dataset).get_results()
        assert {key: [Path(path).parent.name for path in batch[key]] for key in batch} == {
            k: [split + k] * 2 for k in "AB"
        }


def test_montgomery(serve):
    folders = ["CXR_png", "ManualMask/leftMask", "ManualMask/rightMask"]
    files = {f"MontgomerySet/{folder}/{name}": folder for folder in folders for name in ("2.png", "1.png", "Thumbs.db")}
    serve(data.montgomery, zipped(files | {"__MACOSX/._MontgomerySet": ""}))
    dataset = data.montgomery.load_data()
    assert (list(dataset[0]), len(dataset)) == (["image", "mask_left", "mask_right"], 2)
    assert [Path(dataset.parent_path, path).read_text() for path in dataset[0].values()] == folders
    Path(dataset.parent_path, dataset[1]["mask_left"]).unlink()
    with pytest.raises(DataError, match=r"leftMask.*2\.png"):
        data.montgomery.load_data()


@pytest.mark.parametrize(("length", "rows"), [(3, ["to ", "bé\n"]), (4, ["to b", "é\n\n\n"])])
def test_shakespeare(serve, length, rows):
    serve(data.shakespeare, "to bé\n".encode())
    dataset, vocabulary = data.shakespeare.load_data(seq_length=length)
    assert vocabulary == sorted("to bé\n")
    assert ["".join(vocabulary[number] for number in row) for row in dataset["x"]] == rows


def test_penn_treebank(serve):
    serve(data.penn_treebank, b" the <unk> \n cat sat \n", b" cat sat the \n", b" dog sat \n")
    *datasets, vocabulary = data.penn_treebank.load_data(seq_length=3)
    assert vocabulary == ["<eos>", "<unk>", "cat", "sat", "the"]
    assert [dataset["x"].tolist() for dataset in datasets] == [[[4, 1, 0], [2, 3, 0]], [[2, 3, 4]], [[1, 3, 0]]]
    assert Path(data.penn_treebank.load_data(return_text_path=True)[2]).read_text() == " dog sat \n"


class TestCoco:
    @pytest.fixture(autouse=True)
    def published(self, serve):
        images = [{"id": number, "file_name": f"{number:012}.jpg", "height": 4, "width": 6} for number in (9, 5)]
        person = {"image_id": 5, "bbox": [1, 1, 3, 2], "category_id": 1, "segmentation": [[1, 1, 4, 1, 4, 3, 1, 3]]}
        crowd = person | {"bbox": [0, 0, 1, 4], "iscrowd": 1, "segmentation": {"size": [4, 6], "counts": [0, 4, 20]}}
        annotations = {
            "instances": [person, crowd, person | {"image_id": 9, "bbox": [0, 0, 1, 1]}],
            "captions": [{"image_id": number, "caption": f"photo {number}"} for number in (5, 9)],
            "person_keypoints": [person | {"keypoints": [2, 1, 2] * 17}, crowd | {"keypoints": [0] * 51}],
        }
        splits = ("train2017", "val2017")
        files = {
            f"annotations/{kind}_{split}.json": json.dumps({"images": images, "annotations": items})
            for kind, items in annotations.items()
            for split in splits
        }
        photos = [zipped({f"{split}/{image['file_name']}": split for image in images}) for split in splits]
        serve(data.mscoco, zipped(files), *photos)

    def test_annotations(self):
        _, held = data.mscoco.load_data(load_captions=True, load_keypoints=True, replacement=False)
        sample = held[0]
        assert (Path(sample["image"]).read_text(), sample["image_id"], sample["caption"]) == ("val2017", 5, ["photo 5"])
        assert (sample["bbox"], sample["keypoint_bbox"]) == ([(1, 1, 3, 2, 1), (0, 0, 1, 4, 1)], [(1, 1, 3, 2)])
        np.testing.assert_array_equal(sample["keypoint"], np.full((1, 17, 3), [2, 1, 2], np.int32), strict=True)
        assert (held[1]["image_id"], held[1]["bbox"]) == (9, [])

    def test_replacement_stays_on_its_side_of_a_split(self):
        train, _ = data.mscoco.load_data()
        assert [sample["image_id"] for sample in train] == [5, 5]
        with pytest.raises(DataError, match="replacement=False"):
            train.split([1])[0]

    def test_masks_name_the_missing_extra(self, monkeypatch):
        class Absent:
            def find_spec(self, name, *_):
                if name == "pycocotools":
                    raise ModuleNotFoundError(name=name)

        for name in [name for name in sys.modules if name.startswith("pycocotools")]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setattr(sys, "meta_path", [Absent(), *sys.meta_path])
        with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[coco\]"):
            data.mscoco.load_data(load_masks=True)

    def test_masks(self):
        pytest.importorskip("pycocotools")
        expected = np.zeros((2, 4, 6), np.uint8)
        expected[0, 1:3, 1:4] = expected[1, :, 0] = 1
        np.testing.assert_array_equal(data.mscoco.load_data(load_masks=True)[0][0]["mask"], expected, strict=True)


def test_an_archive_is_unpacked_where_folders_cannot_be_renamed(serve, monkeypatch):
    def files_only(source, target, replace=os.replace):
        if os.path.isdir(source):
            raise OSError(errno.EMFILE, "Too many open files")
        if str(target).endswith(".png") and next(moves) == 2:
            raise KeyboardInterrupt
        replace(source, target)

    moves, folders = itertools.count(), ("images_background", "images_evaluation")
    serve(data.omniglot, *(zipped({f"{f}/a/{c}/{n}.png": b"" for c in "12" for n in "ab"}) for f in folders))
    monkeypatch.setattr(os, "replace", files_only)
    with pytest.raises(KeyboardInterrupt):
        data.omniglot.load_data()
    assert [len(part) for part in data.omniglot.load_data()] == [4, 4]
    assert not any("incomplete" in name for name in cached())
