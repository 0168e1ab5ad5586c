"""Embeddings as the plain files of TensorBoard's projector."""

import contextlib
import itertools
import re
from pathlib import Path

import numpy as np
from google.protobuf import text_format
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

from fe._core.files import atomic_path
from fe.trace.io._events.pictures import tile, to_png

_CONFIG = "projector_config.pbtxt"
_TENSORS, _LABELS, _SPRITE = "tensors.tsv", "metadata.tsv", "sprite.png"


def _read(folder: Path) -> ProjectorConfig:
    path = folder / _CONFIG
    return text_format.Parse(path.read_text("utf-8") if path.exists() else "", ProjectorConfig())


def _write(folder: Path, config: ProjectorConfig) -> None:
    with atomic_path(folder / _CONFIG) as temporary:
        temporary.write_text(text_format.MessageToString(config), "utf-8")


def add(folder: Path, step: int, tag: str, vectors: np.ndarray, labels: list[str], sprites: list[np.ndarray]) -> int:
    """Write an embedding, in place of any with that step and tag. Returns how many the folder then has."""
    config = _read(folder)
    name = f"{tag}:{step:05d}"
    entry = next((entry for entry in config.embeddings if entry.tensor_name == name), None)
    if entry is None:
        stem = f"{step:05d}/" + re.sub(r"[^\w-]", "_", tag)
        taken = {entry.tensor_path for entry in config.embeddings}
        paths = (f"{stem}{'_' * extra}/{_TENSORS}" for extra in itertools.count())
        entry = config.embeddings.add(tensor_name=name, tensor_path=next(p for p in paths if p not in taken))
    home = entry.tensor_path.removesuffix(_TENSORS)
    (folder / home).mkdir(parents=True, exist_ok=True)
    np.savetxt(folder / entry.tensor_path, vectors, "%.9g", "\t")
    entry.tensor_shape[:] = vectors.shape
    if labels:
        # A tab would start a column, and a line break or an empty line would shift every later label.
        lines = [" ".join(label.split()) or "(empty)" for label in labels]
        entry.metadata_path = home + _LABELS
        (folder / entry.metadata_path).write_bytes("".join(f"{line}\n" for line in lines).encode())
    if sprites:
        entry.sprite.image_path = home + _SPRITE
        entry.sprite.single_image_dim[:] = sprites[0].shape[:2]
        (folder / entry.sprite.image_path).write_bytes(to_png(tile(sprites, square=True)))
    _write(folder, config)
    return len(config.embeddings)


def rewind(folder: Path, count: int) -> None:
    """Remove all but the first `count` embeddings."""
    config = _read(folder)
    homes = [(folder / entry.tensor_path).parent for entry in config.embeddings[count:]]
    if not homes:
        return
    del config.embeddings[count:]
    _write(folder, config)
    for home in homes:
        for name in (_TENSORS, _LABELS, _SPRITE):
            (home / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            home.rmdir()
            home.parent.rmdir()
