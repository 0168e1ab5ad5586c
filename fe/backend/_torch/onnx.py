"""A function of torch tensors as an ONNX model."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fe._core.imports import require
from fe.backend._framework import Tensor, Tuning
from fe.backend._handle import ModelHandle
from fe.backend._torch.bundle import limits_of
from fe.backend._torch.devices import without_tf32


@contextmanager
def full_precision(handles: Sequence[ModelHandle]) -> Iterator[None]:
    """During the block, the models compute without mixed precision or TF32."""
    require("onnxscript", "onnx", "Export of a torch model to ONNX")
    with ExitStack() as undo:
        undo.enter_context(without_tf32())
        for record in (handle.record for handle in handles):
            undo.callback(setattr, record, "precision", record.precision)
            record.precision = None
        yield


def to_onnx(
    function: Callable[..., Sequence[Tensor]],
    examples: Sequence[Tensor],
    shapes: Sequence[Sequence[int | None]],
    handles: Sequence[ModelHandle],
    opset: int,
) -> tuple[Any, list[list[list[int | None]]]]:
    """The model for inputs of these `shapes`, and the least and greatest size that it takes on each of their axes."""

    class Whole(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.models = torch.nn.ModuleList(handle.model for handle in handles)

        def forward(self, *tensors: Tensor) -> Any:
            return tuple(function(*tensors))

    free = [{axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if size is None} for shape in shapes]
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"), torch.no_grad():
        logger = logging.getLogger("torch.onnx")  # It lists the optional packages that it lacks.
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        for record in (handle.record for handle in handles):
            undo.callback(setattr, record, "tuning", record.tuning)
            record.tuning = Tuning()
        whole = Whole()
        whole.training = False
        program = torch.export.export(whole, tuple(examples), dynamic_shapes=(tuple(free),), strict=False)
        names = program.graph_signature.user_inputs
        limits = [limits_of(program, node) for node in program.graph.nodes if node.name in names]
        return torch.onnx.export(program, opset_version=opset, verbose=False).model_proto, limits
