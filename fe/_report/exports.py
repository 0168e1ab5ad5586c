"""Tie the test reports and the exports of an Estimator to its record."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fe._core.errors import warn
from fe._core.files import PREVIOUS, Location, previous_numbers
from fe._core.previous import Previous, copy_file, set_aside_since
from fe._report.chain import link_to
from fe._report.collect import describe_decisions
from fe._report.models import hash_models
from fe._report.pages import write_report
from fe._report.record import RECORD, Record, check_files, finish_writing, hash_file, now, read_record
from fe._report.rerun import scratch_folder
from fe._report.shipped import hash_tensor, read_shipped
from fe._report.weights import which_weights
from fe.backend._dispatch import handle_of, to_number
from fe.network import Network
from fe.schedule.schedule import all_values
from fe.summary import System


def hash_tensors(network: Network) -> list[str]:
    """The `hash_tensor` of each variable of the models, sorted."""
    return sorted(
        {
            hash_tensor(np.asarray(to_number(handle.read([variable])[0])).tobytes())
            for handle in map(handle_of, network.runtime.models())
            if handle.built
            for variable in handle.variables().values()
        }
    )


def tie_test(run: dict[str, Any], system: System, folder: Location) -> None:
    """If `run` is a test, add the hashes of the files of its verdicts, and those of the tested tensors."""
    if run["mode"] == "test":
        specs = [trace.__fe_spec__() for trace in all_values(system.engine.plan.traces.given)]
        files = [path for spec in specs if spec.failures for path in spec.files() if path.is_file()]
        run["reports"] = [link_to(path, folder) for path in files]
        if hash_models(system.network) == run["weights"]:  # A trace may have put other weights back.
            run["tensors"] = hash_tensors(system.network)


@contextmanager
def recording_export(path: Location, system: System, folder: Location, running: Record | None) -> Iterator[None]:
    """Add the file that the block exports to the report in `folder`, or to the record of a run that is `running`."""
    if scratch_folder():
        yield
        return
    path = path.absolute()
    finish_writing(folder)
    with _keeping(path, folder):
        yield
    if not running and not (folder / RECORD).exists():
        return
    if not running and (faults := check_files(folder)):
        warn(f"The report in {folder} was changed ({', '.join(faults)}), so {path} is not added to it.")
        return
    record = running or read_record(folder / RECORD)
    record["exports"] = [
        *(one for one in record.get("exports", ()) if one["path"] != str(path) or set_aside_since(path, one["after"])),
        _describe(path, system, folder),
    ]
    if not running:
        try:
            write_report(folder, record)
        except Exception as error:
            error.add_note(f"{path} was exported, but could not be added to the report in {folder}.")
            raise


def _describe(path: Location, system: System, folder: Location) -> dict[str, Any]:
    shipped = read_shipped(path)
    derived = sorted(shipped.tensors.difference(hash_tensors(system.network)))
    used = {"exported": which_weights(system), "decisions": describe_decisions(system)}
    return {**link_to(path, folder), "time": now(), "weights": shipped.weights, "derived": derived, **used}


@contextmanager
def _keeping(path: Location, folder: Location) -> Iterator[None]:
    """Set aside a copy of the file that the block replaces, if a report of `folder` names it."""
    digest = hash_file(path)
    reports = [folder, *(folder / PREVIOUS / str(number) for number in previous_numbers(folder)[::-1])]
    records = (report / RECORD for report in reports)
    if not (digest and any(one.is_file() and digest.encode() in one.read_bytes() for one in records)):
        yield
        return
    copy_file(path, copy := Previous().place_for(path))
    try:
        yield
    except BaseException:
        if hash_file(path) == digest:
            copy.unlink()
        raise
