"""Data that is read in order, as users write it. Each notes the rows that it reads."""

import numpy as np

from fe import DataError
from fe.dataset import Samples


def row(number):
    return {"y": number, "class": int(number % 5 == 0)}


class Restartable:
    """An iterable that shuffles, and draws for each item, from the global generator."""

    def __init__(self, count):
        self.count, self.read = count, []

    def __iter__(self):
        for number in np.random.permutation(self.count).tolist():
            self.read.append(number)
            yield {**row(number), "noise": np.random.rand()}


class Resumable(Restartable):
    """One with a state, which goes on from where it stood and counts its own passes."""

    position = passes = 0

    def __iter__(self):
        order = np.roll(np.random.permutation(self.count), self.passes).tolist()
        while self.position < self.count:
            self.position += 1
            self.read.append(order[self.position - 1])
            yield {**row(self.read[-1]), "noise": np.random.rand()}
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        self.position, self.passes = state["position"], state["passes"]


class Rows:
    """A Source, which reads only its shard's rows."""

    def __init__(self, count, damaged=()):
        self.count, self.damaged, self.read, self.open_readers = count, damaged, [], 0

    def __len__(self):
        return self.count

    def fingerprint(self):
        return {"rows": str(self.count)}

    def open(self, order, shard):
        self.open_readers += 1
        return RowReader(self, order, shard)


class RowReader:
    def __init__(self, source, order, shard):
        self.source, self.shard, self.position = source, shard, 0
        rows = np.arange(source.count)
        self.order = np.random.default_rng(order.seed).permutation(rows) if order.shuffle else rows

    def read(self, count):
        chosen = self.order[self.position : self.position + count]
        if not len(chosen):
            return None
        self.position += len(chosen)
        own = chosen[self.shard.rows(len(chosen))].tolist()
        self.source.read += own
        failed = {place: DataError("The row is damaged.") for place, n in enumerate(own) if n in self.source.damaged}
        columns = {key: np.array([row(n)[key] for n in own if n not in self.source.damaged], int) for key in row(0)}
        return Samples(columns, len(chosen), failed, lambda place: (own[place], "rows.bin"))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

    def close(self):
        self.source.open_readers -= 1
