"""The folder in which compiled code is kept for later runs."""

import functools
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def cache_folder() -> Path:
    if folder := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        return Path(folder).absolute() / "fe"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "fe" / "compiled"


def cached(key: Any, fill: Callable[[Path], None]) -> Path:
    """The folder of `key` on this machine. If there is none, `fill` is given an empty one, in a scratch folder."""
    folder = cache_folder() / hashlib.sha256(repr((key, _machine())).encode()).hexdigest()[:32]
    if not folder.exists():
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (made := Path(scratch, "made")).mkdir()
            fill(made)
            try:
                made.rename(folder)
            except OSError:
                if not folder.exists():  # Or another process was quicker.
                    raise
    return folder


@functools.cache
def _machine() -> Any:
    """What decides whether compiled code runs here. It uses all the instructions that the processor has."""
    processor = sorted(torch.cpu.get_capabilities().items())
    return torch.__version__, torch.version.git_version, platform.libc_ver(), processor
