"""The group of workers that take each step together."""

from fe._collective.group import ALONE, Group, Shard, WorkerLost, samples_in, shard_of, take_shard

__all__ = ["ALONE", "Group", "Shard", "WorkerLost", "samples_in", "shard_of", "take_shard"]
