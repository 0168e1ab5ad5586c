"""Start a process for each runner, and let them train one at a time, an epoch each. Linux only."""

import contextlib
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from race.runners import Runner
from race.workloads import Workload, save_arrays

_PATIENCE = 3600
"""The seconds that a runner may take over one slice, in which it may compile a graph for each way out of a loop."""

_MIB = 2**20


@dataclass
class Run:
    """What one process measured. The lists have a value for each epoch; the first is the warm-up.

    Attributes:
        seconds: The time that each epoch took. The first lacks its first step.
        resident_mib: The memory after each epoch: the process's resident set, and what its children alone hold.
        peak_mib: The most of that during the training.
        first_step_seconds: From the start of Python to the end of the first step, imports included.
        stray_cores: How many cores other programs used meanwhile, for each epoch but the first.
        error: The end of what the process printed, if it failed.
    """

    seconds: list[float] = field(default_factory=list)
    resident_mib: list[float] = field(default_factory=list)
    stray_cores: list[float] = field(default_factory=list)
    peak_mib: float = 0.0
    first_step_seconds: float | None = None
    score: float | None = None
    error: str | None = None


Runs = dict[str, list[Run]]
"""By runner, one for each generation."""


def race(workload: Workload, runners: Sequence[Runner], epochs: int, generations: int = 1) -> Runs:
    """Train with each runner for `epochs`, in new processes for each generation. One that fails drops out."""
    return races({workload: runners}, epochs, generations)[workload]


def races(
    entries: Mapping[Workload, Sequence[Runner]], epochs: int, generations: int = 1, starters: int = 1
) -> dict[Workload, Runs]:
    """A `race` on each workload. All processes start first, `starters` at a time, and each waits for its turns."""
    runs: dict[Workload, Runs] = {workload: {runner.name: [] for runner in entries[workload]} for workload in entries}
    with tempfile.TemporaryDirectory() as folder:
        for workload in entries:
            save_arrays(workload, Path(folder, f"{workload.name}.npz"))
        for generation in range(generations):
            with contextlib.ExitStack() as stack:
                pool = stack.enter_context(ThreadPoolExecutor(starters))
                everyone = [
                    stack.enter_context(contextlib.closing(_Racer(runner, workload, Path(folder))))
                    for workload, runners in entries.items()
                    for runner in runners
                ]
                slow_first = sorted(everyone, key=lambda racer: "compile" not in racer.runner.options)
                list(pool.map(lambda racer: racer.start(epochs), slow_first))
                for workload in entries:
                    racers = [racer for racer in everyone if racer.workload is workload]
                    for epoch in range(1, epochs):
                        for racer in racers[:: 1 if (epoch + generation) % 2 else -1]:  # A steady drift favours no one.
                            racer.take_turn()
                    for racer in racers:
                        racer.finish()
                        if starters > 1:  # It was not alone.
                            racer.run.first_step_seconds = None
                        runs[workload][racer.runner.name].append(racer.run)
    return runs


class _Racer:
    """The coordinator's end of a `Session`."""

    def __init__(self, runner: Runner, workload: Workload, folder: Path) -> None:
        self.runner, self.workload, self.run = runner, workload, Run()
        self._data, self._log = folder / f"{workload.name}.npz", folder / f"{workload.name} {runner.name}.log"
        self._pipe, self._theirs = multiprocessing.Pipe()
        self._process: psutil.Popen | None = None

    def start(self, epochs: int) -> None:
        """Start the process, and wait for its first epoch."""
        benchmark, descriptor = Path(__file__).resolve().parents[1], self._theirs.fileno()
        paths = [str(benchmark), str(benchmark.parent), os.environ.get("PYTHONPATH")]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "CUDA_VISIBLE_DEVICES": "",
            "KERAS_BACKEND": "tensorflow",
            "FE_HISTORY": str(self._data.with_name("history.db")),
        }
        started = time.monotonic()
        with self._theirs, self._log.open("w") as log:
            self._process = psutil.Popen(
                [sys.executable, "-m", "race.session", str(descriptor)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[descriptor],
                env=environment,
            )
        if times := self._ask((self.runner, self.workload, self._data, epochs)):
            self.run.first_step_seconds = times[0] - started
            self._record(*times)

    def take_turn(self) -> None:
        if self.run.error:
            return
        began, stray = time.monotonic(), self._stray_seconds()
        if times := self._ask("go"):
            self.run.stray_cores.append(max(self._stray_seconds() - stray, 0) / (time.monotonic() - began))
            self._record(*times)

    def finish(self) -> None:
        self.run.score = self._ask("go")
        self.close()

    def close(self) -> None:
        self._pipe.close()
        self._theirs.close()
        if self._process and self._process.poll() is None:
            for process in self._family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()

    def _family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def _stray_seconds(self) -> float:
        """The processor time that went to anything but this runner, from an arbitrary start."""
        total = psutil.cpu_times()
        return total.user + total.nice + total.system + total.steal - _seconds_used(self._family())

    def _ask(self, message: Any) -> Any:
        """The process's answer, or None once it has failed."""
        if self.run.error:
            return None
        try:
            self._pipe.send(message)
            if self._pipe.poll(_PATIENCE):
                return self._pipe.recv()
            self._fail(f"It did not answer in {_PATIENCE} s.")
        except (EOFError, OSError):
            self._fail(f"It ended with status {self._process.wait()}.")
        return None

    def _fail(self, reason: str) -> None:
        self.close()
        self.run.error = "\n".join([reason, *self._log.read_text(errors="replace").splitlines()[-12:]])

    def _record(self, start: float, end: float) -> None:
        family = self._family()
        if not _comes_to_rest(family):
            self._fail("It keeps using the processor between its turns, which would slow the others.")
            return
        children = sum(child.memory_full_info().uss for child in family[1:])
        # getrusage will not do: its peak starts at that of the parent.
        peak = int(re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{self._process.pid}/status").read_text())[0]) * 1024
        self.run.seconds.append(end - start)
        self.run.resident_mib.append((self._process.memory_info().rss + children) / _MIB)
        self.run.peak_mib = max(self.run.peak_mib, (peak + children) / _MIB)


def _seconds_used(family: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in family)


def _comes_to_rest(family: Sequence[psutil.Process]) -> bool:
    """Wait until the processes use no processor time. Thread pools spin for a while after their last task."""
    used, deadline = None, time.monotonic() + 30
    while time.monotonic() < deadline:
        before, used = used, _seconds_used(family)
        if used == before:
            return True
        time.sleep(0.025)
    return False
