"""Values that change with the epoch or the step."""

from fe.schedule.lr_schedule import cosine_decay, linear_decay
from fe.schedule.schedule import EpochScheduler, RepeatScheduler, Scheduler

__all__ = ["EpochScheduler", "RepeatScheduler", "Scheduler", "cosine_decay", "linear_decay"]
