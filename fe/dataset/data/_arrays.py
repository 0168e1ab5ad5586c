"""Read the array formats in which public data sets come, without running code from them."""

import gzip
import io
import math
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from fe._core.files import PathLike
from fe.dataset.data._store import Remote, Store, reading
from fe.dataset.numpy_dataset import NumpyDataset

IDX_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
NPZ_NAMES = ("x_train", "y_train", "x_test", "y_test")


def check_keys(image_key: str, label_key: str) -> None:
    """Refuse keys that cannot name two columns, before anything is downloaded."""
    if not (isinstance(image_key, str) and isinstance(label_key, str) and image_key and label_key):
        raise TypeError(
            f"image_key and label_key are names such as 'x' and 'y', but got {image_key!r} and {label_key!r}. "
            "Pass a folder by keyword, as root_dir=..."
        )
    if image_key == label_key:
        raise ValueError(f"image_key and label_key must differ, but both are {image_key!r}.")


def labeled(image_key: str, images: np.ndarray, label_key: str, labels: np.ndarray) -> NumpyDataset:
    """A data set of images and their labels."""
    return NumpyDataset({image_key: images, label_key: labels})


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain data, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in ("ndarray", "dtype"):
            return _no_call if name == "ndarray" else np.dtype
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return _empty_array
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "scalar":
            return _scalar
        if module in ("numpy.core.numeric", "numpy._core.numeric") and name == "_frombuffer":
            return _from_buffer
        if (module, name) == ("_codecs", "encode"):
            return _latin1_bytes
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays and plain data are loaded")


def _no_call(*args: Any) -> None:
    """Stands for np.ndarray, which a pickle names but has no reason to call: a call could forge object pointers."""
    raise pickle.UnpicklingError("it calls numpy.ndarray")


def _empty_array(*args: Any) -> np.ndarray:
    return np.empty(0, np.int8)


def _scalar(dtype: np.dtype, data: bytes | str) -> Any:
    return np.frombuffer(_latin1_bytes(data) if isinstance(data, str) else data, dtype)[0]


def _from_buffer(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _latin1_bytes(text: str, encoding: str = "latin1") -> bytes:
    """How Python 3 spells bytes in a protocol that Python 2 can read."""
    return text.encode("latin1")


def read_pickle(file: IO[bytes]) -> Any:
    """A pickle of arrays and plain data, from Python 2 or 3."""
    return _ArrayUnpickler(file, encoding="latin1").load()


def read_npz(path: Path, names: tuple[str, ...]) -> list[np.ndarray]:
    """Some arrays of an npz file. Those of Python objects go through the restricted unpickler."""
    formats = np.lib.format
    arrays = []
    with reading(path), zipfile.ZipFile(path) as archive:
        for name in names:
            with archive.open(f"{name}.npy") as file:
                old = formats.read_magic(file) == (1, 0)
                dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(file)[2]
                if dtype.hasobject:
                    arrays.append(read_pickle(io.BytesIO(file.read())))
                else:
                    file.seek(0)
                    arrays.append(formats.read_array(file, allow_pickle=False))
    return arrays


def read_idx(path: Path) -> np.ndarray:
    """An IDX file of bytes, gzipped or not, whatever its name says."""
    with reading(path):
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        if not data.startswith(b"\0\0\x08"):
            raise ValueError("it does not start like an IDX file of bytes")
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4).tolist()
        values = np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape))
        if len(values) != math.prod(shape):
            raise ValueError(f"it holds {len(values)} values where its header promises {math.prod(shape)}")
        return values.reshape(shape).copy()


def load_mnist_like(
    name: str, remotes: list[Remote], keys: tuple[str, str], root_dir: PathLike | None, *other_places: Path
) -> tuple[NumpyDataset, NumpyDataset]:
    """Train and test sets, from `<name>.npz` or from four IDX files, downloading `remotes` if there are neither."""
    check_keys(*keys)
    store = Store(name, root_dir)
    npz_files = [store.folder / f"{name}.npz", store.root / f"{name}.npz"]
    paths = next(([path] for path in npz_files if path.is_file()), None)
    paths = paths or next(filter(None, map(_idx_files, [*store.places, *other_places])), None)
    paths = paths or store.fetch(*remotes)
    arrays = read_npz(paths[0], NPZ_NAMES) if len(paths) == 1 else list(map(read_idx, paths))
    with reading(paths[0] if len(paths) == 1 else paths[0].parent):
        return labeled(keys[0], arrays[0], keys[1], arrays[1]), labeled(keys[0], arrays[2], keys[1], arrays[3])


def _idx_files(folder: Path) -> list[Path] | None:
    """All four files, under any of the names that downloading and unpacking leave."""
    found = []
    for name in IDX_NAMES:
        spellings = [folder / f"{name}.gz", folder / name, folder / name.replace("-idx", ".idx")]
        found += [path for path in spellings if path.is_file()][:1]
    return found if len(found) == len(IDX_NAMES) else None
