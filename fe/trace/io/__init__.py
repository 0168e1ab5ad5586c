"""Traces that write files: weights, tables, TensorBoard logs and images."""

from fe.trace.io.csv_logger import CSVLogger
from fe.trace.io.display import BatchDisplay, GridDisplay, ImageSaver, ImageViewer
from fe.trace.io.generate import Generate
from fe.trace.io.mlflow import MLflow
from fe.trace.io.restore_wizard import RestoreWizard
from fe.trace.io.savers import BestModelSaver, ModelSaver
from fe.trace.io.tensorboard import TensorBoard
from fe.trace.io.test_report import TestCase, TestReport
from fe.trace.io.traceability import ModelCard, Traceability

__all__ = [
    "BatchDisplay",
    "BestModelSaver",
    "CSVLogger",
    "Generate",
    "GridDisplay",
    "ImageSaver",
    "ImageViewer",
    "MLflow",
    "ModelCard",
    "ModelSaver",
    "RestoreWizard",
    "TensorBoard",
    "TestCase",
    "TestReport",
    "Traceability",
]
