"""Traces that steer a run: learning rates, early stops, frozen layers, averaged weights and calibration."""

from fe.trace.adapt.calibrator import PBMCalibrator
from fe.trace.adapt.learning_rate import LRScheduler, ReduceLROnPlateau
from fe.trace.adapt.stopping import EarlyStopping, TerminateOnNaN
from fe.trace.adapt.weights import EMA, Freeze

__all__ = ["EMA", "EarlyStopping", "Freeze", "LRScheduler", "PBMCalibrator", "ReduceLROnPlateau", "TerminateOnNaN"]
