"""The group of workers that take each step together."""

from fe._collective.group import ALONE, Group, Shard, WorkerLost, rows_to_load, samples_in, shard_of

__all__ = ["ALONE", "Group", "Shard", "WorkerLost", "rows_to_load", "samples_in", "shard_of"]
