"""Traces that steer a run: learning rates, early stops, frozen layers, averaged weights, calibration and thresholds."""

from fe.trace.adapt.calibrator import PBMCalibrator
from fe.trace.adapt.learning_rate import LRScheduler, ReduceLROnPlateau
from fe.trace.adapt.stopping import EarlyStopping, TerminateOnNaN
from fe.trace.adapt.threshold import ChooseThreshold
from fe.trace.adapt.weights import EMA, Freeze

__all__ = [
    "EMA",
    "ChooseThreshold",
    "EarlyStopping",
    "Freeze",
    "LRScheduler",
    "PBMCalibrator",
    "ReduceLROnPlateau",
    "TerminateOnNaN",
]
