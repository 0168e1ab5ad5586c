"""Helpers for scripts, ops and traces."""

from fe._core.console import Suppressor, Timer
from fe._core.cores import cpu_count
from fe._core.data import Data
from fe._core.integrity import is_valid_file
from fe._core.keys import to_list, to_set
from fe._core.nest import get_batch_size
from fe._core.padding import pad_batch, pad_data
from fe._display import BatchDisplay, GridDisplay, ImageDisplay
from fe.backend._dispatch import to_number
from fe.backend._input_spec import FeInputSpec
from fe.backend.devices import detach_tensors, get_device, get_num_devices, get_num_gpus, move_tensors_to_device

__all__ = [
    "BatchDisplay",
    "Data",
    "FeInputSpec",
    "GridDisplay",
    "ImageDisplay",
    "Suppressor",
    "Timer",
    "cpu_count",
    "detach_tensors",
    "get_batch_size",
    "get_device",
    "get_num_devices",
    "get_num_gpus",
    "is_valid_file",
    "move_tensors_to_device",
    "pad_batch",
    "pad_data",
    "to_list",
    "to_number",
    "to_set",
]
