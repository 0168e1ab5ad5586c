"""Jobs of three processes with the variables that srun sets, all at once. Usage: under_srun.py FOLDER.

Like srun by default, nothing here ends a job's other processes when one has failed.
"""

import atexit
import contextlib
import datetime
import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import spread
import tiny
import torch
import torch._dynamo  # Once, in place of each process.
import torch.distributed as dist

import fe
from fe._collective.pytorch import backends
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.model import ModelOp

TIMEOUT = 6
FOLDER = Path(sys.argv[1])
JOBS = {}


def job(ends=(0, 1, 2)):
    """`ends` are the ranks that must end by themselves."""
    return lambda fn: JOBS.setdefault(fn.__name__, (fn, ends))


def fit(at_step=lambda step: None, first=(), **options):
    fe.enable_deterministic(3)
    setting = spread.Setting("torch", fe.distribute.Torchrun(**options), FOLDER)
    hook = tiny.Hook(mode="train", on_batch_end=lambda system, data: at_step(system.global_step))
    hook.every_worker = True
    estimator = setting.estimator([*first, *tiny.regression(setting.model())], traces=hook)
    return spread.fitted(estimator)["weights"].tolist()


def on(rank, action):
    return lambda step: action() if step == 2 and int(os.environ["SLURM_PROCID"]) == rank else None


def refuse():
    raise ValueError("no such luck")


def asleep():
    time.sleep(600)


@job()
def slow(rank):
    """All take longer than the timeout at once. Then the first is late four times, for longer than it in all."""
    pauses = [TIMEOUT + 1]

    def dawdle(x):
        time.sleep(pauses.pop(0) if pauses else 0)
        return x

    def be_late(step):
        time.sleep(TIMEOUT / 3 if step < 5 and not rank else 0)

    with pytest.raises(fe.GraphError, match="absent"):
        tiny.estimator([ModelOp(tiny.mlp("torch"), "absent", "y")], strategy=fe.distribute.Torchrun()).fit()
    print(json.dumps(fit(be_late, [LambdaOp(dawdle, "x", "x")], timeout=TIMEOUT)))


@job()
def raises(rank):
    backends.uses_nccl = lambda: True
    fit(on(2, refuse))


@job()
def first_raises(rank):
    fit(on(0, refuse))


@job()
def raises_and_stays(rank):
    """No socket closes, so the others are as blind as in NCCL."""
    with contextlib.suppress(ValueError):
        fit(on(0, refuse))
    fit()


@job()
def stalls_in_the_scripts_group(rank):
    patience = datetime.timedelta(hours=5)
    dist.init_process_group("gloo", f"file://{FOLDER}/store", patience, 3, rank)
    subgroup = dist.new_group([1, 2], patience)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=subgroup) if rank else None
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    before = backend.options._timeout  # torch may have taken off the time that the start took.
    fit()

    def at_step(step):
        on(2, asleep)(step)
        if rank:
            net(torch.ones(1)).backward()

    try:
        fit(at_step, timeout=TIMEOUT)
    finally:
        print(backend.options._timeout - before)


@job(ends=(0, 2))
def freezes(rank):
    fit()
    fit(on(1, lambda: os.kill(os.getpid(), signal.SIGSTOP)), timeout=TIMEOUT)


@job(ends=(1, 2))
def first_freezes(rank):
    fit()
    fit(on(0, lambda: os.kill(os.getpid(), signal.SIGSTOP)), timeout=TIMEOUT)


@job(ends=(0,))
def never_come(rank):
    asleep() if rank else fit(timeout=1)


def start():
    """In each child, returns its work."""
    awaited = {}
    for number, (name, (work, ends)) in enumerate(JOBS.items()):
        for rank in range(3):
            if not (child := os.fork()):
                for descriptor, kind in ((1, "out"), (2, "err")):
                    os.dup2(os.open(FOLDER / f"{name}.{rank}.{kind}", os.O_WRONLY | os.O_CREAT), descriptor)
                variables = {"PROCID": rank, "LOCALID": rank, "NTASKS": 3, "JOB_ID": 7_000_000 + number, "STEP_ID": 0}
                os.environ.update({f"SLURM_{key}": str(value) for key, value in variables.items()})
                os.environ["SLURM_STEP_NODELIST"] = "127.0.0.[1-2,7],127.0.1.1"
                return work, rank
            if rank in ends:
                awaited[child] = f"{name}.{rank}"
    for child, name in awaited.items():
        (FOLDER / f"{name}.status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
    os._exit(0)  # The namespace ends the rest.


@atexit.register
def hurry():
    """It runs after fe's own handlers, and spares a worker that has raised the seconds of unloading torch."""
    if hasattr(sys, "last_value"):
        sys.stdout.flush()
        os._exit(1)


work, rank = start()
destroy = dist.destroy_process_group
dist.destroy_process_group = lambda: print("The group is destroyed.", file=sys.stderr) or destroy()
work(rank)
