"""The group of workers that take each step together."""

from fe._collective.group import ALONE, SAMPLES, Group, WorkerLost, share_of, take_share

__all__ = ["ALONE", "SAMPLES", "Group", "WorkerLost", "share_of", "take_share"]
