"""One worker's part of every scenario. Usage: in_a_group.py FRAMEWORK FOLDER [SIZE [RANK]]."""

import subprocess
import sys
from pathlib import Path

import spread

import fe


class OnTensorFlow(fe.distribute.Strategy):
    """Keeps one group for all scenarios, where `Ray` would start new workers for each."""

    def __init__(self, group):
        self.group = group

    def launch(self, job):
        job.run(self.group)
        outcome = self.group.broadcast(None if self.group.rank else job.outcome())
        if self.group.rank:
            job.adopt(outcome)


framework, folder, *numbers = sys.argv[1:]
if framework == "torch":
    from fe._collective.pytorch import LaunchedGroup

    group, strategy = LaunchedGroup.from_environment(1800.0), fe.distribute.Torchrun()
else:
    size, rank = [*map(int, numbers), 0][:2]
    others = [subprocess.Popen([sys.executable, *sys.argv, str(other)]) for other in range(1, size) if not rank]
    from fe._collective.tensorflow import TensorFlowGroup

    group = TensorFlowGroup(rank, [f"127.0.0.1:{20000 + number}" for number in range(size)])
    strategy = OnTensorFlow(group)

for length in (0, 990, 1010, 70_000):  # Around the size at which a message needs a second exchange.
    assert group.gather(b"x" * length * group.rank) == [b"x" * length * rank for rank in range(group.size)]
    assert group.broadcast("y" * length * (1 - group.rank)) == "y" * length
setting = spread.Setting(framework, strategy, Path(folder), group.rank, lambda: group.gather(None))
spread.run_all(setting, ["per_worker", *spread.SCENARIOS])
assert ("torch" if framework == "tf" else "tensorflow") not in sys.modules
if framework == "tf":
    sys.exit(max([0, *(abs(other.wait()) for other in others)]))
