"""The weights inside a bundle or an ONNX file, read without making a model or running any of its code."""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from fe._core.files import Location, local_copy
from fe._core.imports import require


class Shipped(NamedTuple):
    """What an exported file holds.

    Attributes:
        weights: The hash that it states for each model, by name.
        tensors: The `hash_tensor` of each tensor that its models really have.
    """

    weights: dict[str, str | None]
    tensors: set[str]


def hash_tensor(content: bytes) -> str:
    """The first half of the SHA-256 of a tensor's bytes in C order."""
    return hashlib.sha256(content).hexdigest()[:32]


def read_shipped(path: Location) -> Shipped:
    """Raises a ValueError for a file that is no export, and an ImportError if its format needs an absent library."""
    with local_copy(path) as local:
        with local.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        try:
            if is_zip or path.suffix.lower() != ".onnx":
                return _read_bundle(local)
            return _read_onnx(local)
        except ImportError:
            raise
        except Exception as error:  # Five parsers, with errors of their own.
            raise ValueError(f"It is damaged, or no bundle or ONNX file ({type(error).__name__})") from error


def _read_bundle(path: Path) -> Shipped:
    tensors: set[str] = set()
    with zipfile.ZipFile(path) as archive:
        stated = json.loads(archive.read("bundle.json")).get("weights_sha256", {})
        for name in archive.namelist():
            if name.endswith("/weights.safetensors"):
                tensors |= {hash_tensor(one["data"]) for _, one in safetensors.deserialize(archive.read(name))}
            elif name.endswith("/model.keras"):
                with zipfile.ZipFile(io.BytesIO(archive.read(name))) as keras_file:
                    content = io.BytesIO(keras_file.read("model.weights.h5"))
                with require("h5py", "tensorflow", "Reading the weights of a Keras model").File(content) as group:
                    tensors |= {hash_tensor(array.tobytes()) for array in _arrays_in(group)}
    return Shipped(dict(stated), tensors)


def _arrays_in(group: Any) -> Iterator[np.ndarray]:
    for item in group.values():
        if hasattr(item, "values"):
            yield from _arrays_in(item)
        elif not item.dtype.hasobject:
            yield np.asarray(item)


def _read_onnx(path: Path) -> Shipped:
    onnx = require("onnx", "onnx", "Reading the weights of an ONNX file")
    model = onnx.load_model_from_string(path.read_bytes())
    stated = json.loads({entry.key: entry.value for entry in model.metadata_props}["weights_sha256"])
    arrays = (onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer if not tensor.external_data)
    return Shipped(dict(stated), {hash_tensor(array.tobytes()) for array in arrays if not array.dtype.hasobject})
