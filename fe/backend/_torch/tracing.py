"""Whether this thread is capturing a graph, in which tensors have no values."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fe.backend._torch.capture.models import ModelGraphs
    from fe.backend._torch.capture.recorder import Recorder


class _Now(threading.local):
    recorder: "Recorder | None" = None
    """What takes down the graph."""
    models: "ModelGraphs | None" = None
    """What calls the models, in a step that is compiled but is not one graph."""


NOW = _Now()
