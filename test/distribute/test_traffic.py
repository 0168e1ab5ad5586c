"""What a rank sends in a step does not grow with the number of ranks, and holds no pickled object."""

import json

import pytest
from isolation import offline  # noqa: F401

SCRIPT = """
import json, pathlib, traffic
found = {f"{shard} {size}": traffic.per_step(size, shard, pathlib.Path(f"{shard}{size}"))
         for shard in (False, True) for size in (2, 64)}
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def counted(offline):  # noqa: F811
    return json.loads(offline("-c", SCRIPT).stdout.splitlines()[-1])


@pytest.mark.parametrize("shard", [False, True])
def test_a_step_costs_a_rank_the_same_among_2_and_among_64(counted, shard):
    calls, size, pickled = counted[f"{shard} 2"]
    weights = 4 * (2 * 64 * 64 + 64)
    assert pickled == 0 and 0 < calls <= 15
    assert 0 < size - weights * (3 if shard else 1) < 1000  # Sharded weights are gathered for both passes.
    assert counted[f"{shard} 64"] == [calls, size, 0]
