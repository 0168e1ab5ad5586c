"""One live run at a time writes a directory's checkpoints, without locks."""

import errno
import json
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from tiny import Hook, batches, estimator, mlp, regression

from fe._core.errors import CheckpointError
from fe._core.files import as_path, files_under
from fe._state import lease
from fe._state.lease import Lease
from fe._state.storage import Storage
from fe.trace.io import RestoreWizard, Traceability

HOLD = """
import sys
from fe._state.lease import Lease
from fe._state.storage import Storage
Lease(Storage(sys.argv[1]))
print(flush=True)
input()
"""


@pytest.fixture(params=["", "memory://"])
def files(request, tmp_path):
    return Storage(as_path(f"{request.param}{tmp_path}/run"))


def write_foreign(files, number=1, age=0):
    holder = {"token": "theirs", "host": "elsewhere", "pid": 1, "process": "a/b/1", "renewed": time.time() - age}
    files.write(f"fe-lease-{number:06}.json", json.dumps(holder).encode())


def test_a_lease_is_refused_until_it_is_released(files):
    first = Lease(files)
    with pytest.raises(CheckpointError, match=f"Another run .*process {os.getpid()}"):
        Lease(files)
    first.confirm()
    first.release()
    Lease(files).release()
    assert files.names() == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_on_one_host_the_process_tells_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "TERM_SECONDS", None)  # Waiting would raise.
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with pytest.raises(CheckpointError, match=f"process {job.pid}"):
            Lease(Storage(tmp_path))
        job.kill()
    Lease(Storage(tmp_path)).release()


@pytest.mark.parametrize("holder", ["renews", "silent", "long gone", "empty"])
def test_across_hosts_only_a_holder_that_renews_is_waited_for_in_vain(files, holder, monkeypatch):
    naps = []

    def sleep(seconds):
        naps.append(seconds)
        if holder == "renews" and len(naps) == 6:
            write_foreign(files, age=-1)

    write_foreign(files, age=3600 * (holder == "long gone"))
    if holder == "empty":
        files.write("fe-lease-000001.json", b"")
    monkeypatch.setattr(lease, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: sum(naps), time=time.time))
    if holder == "renews":
        with pytest.raises(CheckpointError, match="on elsewhere"):
            Lease(files)
    else:
        taken = Lease(files)
        assert (files.names(), sum(naps)) == (["fe-lease-000002.json"], 0 if holder == "long gone" else 30)
        taken.release()


def test_a_holder_renews_its_lease(files, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.001)
    renewed, write = threading.Event(), files.write
    monkeypatch.setattr(files, "write", lambda *arguments: (write(*arguments), renewed.set()))
    held = Lease(files)
    assert renewed.wait(60)
    held.release()
    assert files.names() == []


def fit(directory, epochs, *traces):
    estimator(regression(mlp("torch")), batches(2), epochs, traces=[RestoreWizard(directory), *traces]).fit(verbose=0)


def test_a_run_that_has_lost_its_lease_stops_writing(files):
    def take_over(system, data):
        write_foreign(files, 2)
        files.write("record.json", b"theirs")

    with pytest.raises(CheckpointError, match="taken over"):
        fit(files.root, 3, Hook(on_epoch_begin=take_over), Traceability(files.root))
    assert [name for name in files_under(files.root) if name.startswith("fe-")] == ["fe-lease-000002.json"]
    assert files.read("record.json") == b"theirs"


def test_a_damaged_checkpoint_is_passed_over_without_renaming_a_folder(files, monkeypatch):
    def files_only(source, target, replace=os.replace):
        if os.path.isdir(source):
            raise OSError(errno.EMFILE, "Too many open files")
        replace(source, target)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, files_only)
    fit(files.root, 2)
    files.remove("fe-checkpoint-000002/arrays.safetensors")
    with pytest.warns(UserWarning, match="arrays.safetensors is missing"):
        fit(files.root, 2)
    assert files.names() == ["fe-checkpoint-000001", "fe-checkpoint-000002.damaged", "fe-checkpoint-000003"]
