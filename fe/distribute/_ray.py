"""The strategy that runs an Estimator on Ray's workers."""

import dataclasses
import datetime
import math
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fe._collective import WorkerLost
from fe._core.cores import cpu_count
from fe._core.errors import GraphError, check_choice, check_count, check_number, warn
from fe._core.files import Location, PathLike, as_path, check_writable, files_under
from fe._engine.job import Job
from fe._engine.logs.recorder import RunRecorder
from fe._engine.strategy import Strategy
from fe._plan.duration import as_seconds
from fe._plan.spec import TraceSpec
from fe._state.signals import HeldSignals, leave
from fe.backend._dispatch import handle_of
from fe.distribute._local_ray import import_ray, is_ours, local_ray
from fe.distribute._payload import Sender
from fe.summary import System
from fe.trace.io import RestoreWizard

if TYPE_CHECKING:
    from fe.distribute._attempt import Attempt


class Ray(Strategy):
    """Runs `fit`, `evaluate` and `test` on Ray Train's workers, for torch and TensorFlow Networks.

    Afterwards the caller's models, ops and traces are as if the run had taken place in its own process.

    Args:
        num_workers: How many processes share each batch.
        use_gpu: Give each worker a GPU.
        address: The cluster to connect to, as for `ray.init`. With None, the Ray that the script has connected to is
            used. Failing that, one is started on this machine for each call, and contacts nothing outside it.
        storage_path: The folder or URI for the checkpoints of a `fit` that has no RestoreWizard. They are removed when
            it has finished. On a cluster, all nodes should see it. By default it is the temporary folder.
        max_retries: How often to start again, from the last checkpoint, after a worker has died.
        resources_per_worker: Ray resources, such as `{"CPU": 4}`. A worker has as many threads as CPUs. By default,
            it has one CPU of a cluster, or its share of this machine's cores.
        shard: Keep only a part of each torch model's weights, gradients and optimizer state on each worker.
        timeout: How long a worker may keep the others waiting: "30m", a timedelta, or seconds. The run then fails.
    """

    def __init__(
        self,
        num_workers: int,
        use_gpu: bool = False,
        address: str | None = None,
        storage_path: PathLike | None = None,
        max_retries: int = 3,
        resources_per_worker: Mapping[str, float] | None = None,
        *,
        shard: bool = False,
        timeout: str | float | datetime.timedelta = "30m",
    ) -> None:
        self.num_workers = check_count("num_workers", num_workers)
        self.use_gpu = check_choice("use_gpu", use_gpu, (True, False))
        self.max_retries = check_count("max_retries", max_retries, minimum=0)
        if not isinstance(address, str | None):
            raise TypeError(f"address is text such as 'auto' or '10.0.0.1:6379', or None, but got {address!r}.")
        if not isinstance(resources_per_worker, Mapping | None):
            raise TypeError(f"resources_per_worker is a dict such as {{'CPU': 4}}, but got {resources_per_worker!r}.")
        self.address = address
        self.storage_path = None if storage_path is None else as_path(storage_path, "storage_path").absolute()
        self.resources_per_worker = {
            name: check_number(f"resources_per_worker[{name!r}]", amount, at_least=0)
            for name, amount in (resources_per_worker or {}).items()
        }
        if (self.resources_per_worker.get("GPU", use_gpu) > 0) != use_gpu:
            raise ValueError(f"use_gpu is {use_gpu}, but resources_per_worker has {resources_per_worker}. Change one.")
        if not (use_gpu or any({"CPU": 1, **self.resources_per_worker}.values())):
            raise ValueError(f"A worker must reserve something, but resources_per_worker is {resources_per_worker}.")
        self.shard = check_choice("shard", shard, (True, False))
        self.timeout = as_seconds("timeout", timeout)
        import_ray()

    def __repr__(self) -> str:
        return f"Ray({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def launch(self, job: Job) -> None:
        system = job.estimator.system
        with ExitStack() as stack:
            recorder = stack.enter_context(_recording(system, job))
            self._prepare(job)
            fits = "train" in job.modes
            saves = fits and system.engine.plan.traces.checkpoint_policy() is not None
            added = [_Safeguard(stack.enter_context(self._folder()))] if fits and self.max_retries and not saves else []
            sender = Sender(dataclasses.replace(job, recorded=False, added=(*job.added, *added)))
            cpus = math.ceil(self.num_workers * self.resources_per_worker.get("CPU", 1))
            stack.enter_context(local_ray(cpus, self.address))
            signals = HeldSignals() if saves else None
            if signals:
                stack.callback(signals.restore)
            attempt = self._see_through(sender, system, recorder, signals)
            if attempt.error:
                raise sender.error(attempt.error)
            if attempt.outcome:
                sender.take_outcome(attempt.outcome)
            if signals and signals.pending:
                leave(signals.pending)

    def _prepare(self, job: Job) -> None:
        """Find mistakes before Ray starts, and let each model make the weights that are to be sent."""
        job.prepare()
        if self.num_workers == 1 or "train" not in job.modes:
            return
        for handle in map(handle_of, job.estimator.network.runtime.models()):
            for name, layer in handle.layers().items():
                if getattr(layer, "synchronized", 0) is True and getattr(layer, "trainable", False):
                    raise GraphError(
                        f"Layer {name!r} of model {handle.name!r} has synchronized=True, but on Ray it would normalize "
                        "each worker's shard of a batch alone. Pass synchronized=False to accept that, or train under "
                        "tf.distribute.MirroredStrategy."
                    )

    def _see_through(
        self, sender: Sender, system: System, recorder: RunRecorder | None, signals: HeldSignals | None
    ) -> "Attempt":
        """The first attempt that ends with an outcome or an exception."""
        from fe.distribute._attempt import Attempt
        from fe.distribute._worker import Assignment

        def on_progress(epoch: int, step: int) -> None:
            if recorder:
                recorder.note_progress(epoch, step)

        ray, resources, warned = import_ray(), self._resources(), set[Any]()
        terminal, framework = getattr(sys.stdout, "isatty", bool)(), system.network.runtime.framework().name
        path = [os.path.abspath(entry) for entry in sys.path]
        payload = ray.put(sender.payload)
        assignment = Assignment(self.num_workers, payload, framework, os.getcwd(), path, terminal, self.timeout)
        for retries in range(self.max_retries + 1):
            attempt = Attempt(on_progress, warned, signals)
            attempt.run(assignment, resources, self._environment(resources))
            if attempt.stall:
                raise TimeoutError(attempt.stall)
            if attempt.outcome or attempt.error:
                return attempt
            if signals and signals.pending:
                leave(signals.pending)
            if retries < self.max_retries:
                print(
                    f"FastEstimator-Ray: A worker has died. Starting again: retry {retries + 1} of {self.max_retries}.",
                    file=sys.stderr,
                    flush=True,
                )
        raise WorkerLost(
            f"A worker has died, and max_retries={self.max_retries} allows no further start. If it ran out of memory, "
            f"lower batch_size or use fewer workers on each machine.\n{attempt.loss}"
        )

    def _resources(self) -> dict[str, float]:
        """What each worker reserves. Ray would wait for ever for more than there is."""
        ours, total = is_ours(), import_ray().cluster_resources()
        share = max(cpu_count() // self.num_workers, 1) if ours else 1
        wanted = {"CPU": min(share, total.get("CPU", 0) / self.num_workers) if ours else share}
        wanted |= {"GPU": 1} if self.use_gpu else {}
        wanted |= self.resources_per_worker
        for name, amount in wanted.items():
            if (needed := amount * self.num_workers) > total.get(name, 0) + 1e-9:
                lack = f"{self.num_workers} workers need {needed:g} {name}, but Ray has {total.get(name, 0):g}."
                if ours:
                    raise ValueError(f"{lack} Ask for less, or give the address of a cluster.")
                warn(f"{lack} The run waits until the cluster has grown; lower num_workers or resources_per_worker.")
        return wanted

    def _environment(self, resources: Mapping[str, float]) -> dict[str, str]:
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(int(resources["CPU"]), 1))
        return {
            "OMP_NUM_THREADS": threads,
            "TF_NUM_INTRAOP_THREADS": os.environ.get("TF_NUM_INTRAOP_THREADS", threads),
            "COLUMNS": str(shutil.get_terminal_size().columns),
            **({} if self.use_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
        }

    @contextmanager
    def _folder(self) -> Iterator[Location]:
        """A new folder. After a failure it is kept if it is under `storage_path` and holds a checkpoint."""
        try:
            folder: Location
            if self.storage_path:
                check_writable(folder := self.storage_path / f"fe-run-{secrets.token_hex(4)}")
            else:
                folder = Path(tempfile.mkdtemp(prefix="fe-run-"))
        except OSError as error:
            error.add_note(f"storage_path must be a folder that can be written to, but {self.storage_path} is not.")
            raise
        kept = False
        try:
            yield folder
        except BaseException as error:
            if kept := bool(self.storage_path and any(folder.glob("fe-checkpoint-*[0-9]"))):
                error.add_note(f"To go on from the last checkpoint, add RestoreWizard({str(folder)!r}).")
            raise
        finally:
            if not kept and isinstance(folder, Path):
                shutil.rmtree(folder, ignore_errors=True)
            elif not kept:
                for name in files_under(folder):
                    (folder / name).unlink()


class _Safeguard(RestoreWizard):
    """The checkpoints that only a retry reads. Nobody asked for them, so they are mentioned only when one is used."""

    def __init__(self, directory: Location) -> None:
        super().__init__(directory, every_minutes=10)

    def __fe_spec__(self) -> TraceSpec:
        spec = super().__fe_spec__()
        return dataclasses.replace(
            spec, checkpoints=spec.checkpoints and dataclasses.replace(spec.checkpoints, quiet=True)
        )


@contextmanager
def _recording(system: System, job: Job) -> Iterator[RunRecorder | None]:
    """Keep the run's entry for `fe history`, which is to name the caller's script and process."""
    if not job.recorded:
        yield None
        return
    recorder = RunRecorder()
    recorder.system = system
    recorder.open()
    try:
        yield recorder
    except BaseException as error:
        recorder.on_close(error)
        raise
    recorder.on_close(None)
