"""Traces that write files: weights, tables, TensorBoard logs and images."""

from fe.trace.io.csv_logger import CSVLogger
from fe.trace.io.savers import BestModelSaver, ModelSaver
from fe.trace.io.tensorboard import TensorBoard

__all__ = ["BestModelSaver", "CSVLogger", "ModelSaver", "TensorBoard"]
