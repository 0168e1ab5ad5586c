"""What a strategy of one's own is made of."""

from fe._collective import Group
from fe._engine.job import Job
from fe._engine.strategy import Strategy

__all__ = ["Group", "Job", "Strategy"]
