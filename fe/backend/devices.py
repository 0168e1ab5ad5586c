"""Count devices, and move tensors between them."""

import itertools
import os
import re
import subprocess
from typing import Any

from fe._core.errors import check_choice
from fe._core.nest import map_leaves
from fe.backend._dispatch import MODULES, backend_module, framework_name, get_framework, loaded_frameworks
from fe.backend._framework import Framework


def get_num_gpus() -> int:
    """The number of GPUs that the imported frameworks can use. If neither is imported, NVIDIA's driver is asked."""
    if frameworks := loaded_frameworks():
        return max(framework.num_gpus for framework in frameworks)
    try:  # To import a framework here could load the one that the script does not use.
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count

    def exists(name: str) -> bool:
        return int(name) < count if name.isdecimal() else name.startswith(("GPU-", "MIG-")) and name in listing

    # CUDA stops reading the list at the first name that it does not know.
    return len(set(itertools.takewhile(exists, map(str.strip, visible.split(",")))))


def get_num_devices() -> int:
    """The number of GPUs, or 1 if there is none. A Network runs on one of them."""
    return max(get_num_gpus(), 1)


def get_device(framework: str | None = None) -> Any:
    """The device that a Network runs on by default, or in a run that run's: a `torch.device`, or a name like "/GPU:0".

    Args:
        framework: "torch" or "tf". By default the one that is imported, and torch if both are. If neither is, the
            result is "cuda:0" or "cpu".
    """
    if framework is not None:
        return get_framework(check_choice("framework", framework, MODULES)).device
    if frameworks := loaded_frameworks():
        return frameworks[0].device
    return "cuda:0" if get_num_gpus() else "cpu"


def move_tensors_to_device(data: Any, device: Any) -> Any:
    """`data` with each tensor, however deep in lists, tuples, sets and dicts, on `device`. The rest stays as it is.

    Args:
        data: The values.
        device: A name such as "cpu", "cuda:0" or "/GPU:0", which either framework takes, or a `torch.device`.
    """
    named = re.fullmatch(r"(?:.*/)?(?:device:)?([a-z]+)(?::(\d+))?", str(device).lower())
    if not named:
        raise ValueError(f"device must be a name such as 'cpu', 'cuda:0' or '/GPU:0', but got {device!r}.")
    kind, index = named[1].replace("cuda", "gpu"), None if named[2] is None else int(named[2])

    def move(value: Any) -> Any:
        owner = _owner(value)
        return backend_module(owner.name, "devices").move(value, kind, index) if owner else value

    return map_leaves(move, data)


def detach_tensors(data: Any) -> Any:
    """`data` with each tensor, however deep in lists, tuples, sets and dicts, cut off from its gradient."""
    return map_leaves(lambda value: owner.detach(value) if (owner := _owner(value)) else value, data)


def _owner(value: Any) -> Framework | None:
    name = framework_name(value)
    return get_framework(name) if name and get_framework(name).is_tensor(value) else None
