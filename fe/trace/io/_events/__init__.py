"""The files that TensorBoard reads, written without TensorFlow."""

from fe.trace.io._events import graph, pictures, projector, values
from fe.trace.io._events.folder import ROOT, RunFolder

__all__ = ["ROOT", "RunFolder", "graph", "pictures", "projector", "values"]
