"""Run a graph in ONNX Runtime."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx
import onnxruntime

_FATAL = 4


def session_of(model: onnx.ModelProto) -> Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]:
    """The model as a function from its inputs to its outputs, on the CPU. Errors are raised, and not logged too."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [output.name for output in model.graph.output]
    return lambda inputs: dict(zip(names, session.run(names, dict(inputs)), strict=True))
