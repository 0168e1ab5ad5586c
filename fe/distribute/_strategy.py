"""What a strategy of one's own is made of."""

from fe._collective import Group
from fe._engine.job import Job
from fe._engine.strategy import Strategy
from fe.backend._placement import Placement

__all__ = ["Group", "Job", "Placement", "Strategy"]
