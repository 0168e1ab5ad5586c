"""The trace that writes a report which an auditor can verify."""

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from fe._core.data import Data
from fe._core.errors import CheckpointError, check_count, warn
from fe._core.files import Location, PathLike, as_path, as_text
from fe._core.hiding import showing
from fe._core.keys import Keys, parse_keys
from fe._core.previous import Previous, last_number
from fe._core.secrets import same_code, same_hashes
from fe._core.seeds import get_seed
from fe._plan.spec import KnownWeights, Priority, TraceSpec
from fe._report import collect, provenance, rerun
from fe._report.data import scan_data
from fe._report.exports import recording_export, tie_test
from fe._report.graph import describe_phases
from fe._report.hashes import FileHashes
from fe._report.leakage import check_groups, find_leakage, finding_text
from fe._report.models import describe_model, named_models
from fe._report.pages import write_report
from fe._report.record import (
    FILES,
    HTML,
    RECORD,
    Record,
    check_files,
    finish_writing,
    new_record,
    now,
    read_record,
    set_aside,
)
from fe._report.stages import Stage, note_stage
from fe._report.visible import visible_text
from fe._report.weights import is_averaged, mark_foreign, start_of, which_weights
from fe._state.describe import describe_error
from fe._state.lease import LeaseLost
from fe.backend._dispatch import handle_of
from fe.schedule.schedule import all_values
from fe.summary.system import status_of
from fe.trace.io.savers import saved_by
from fe.trace.trace import Trace, say


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """What only people can say about a model, for its Traceability report. A field left empty is shown as not stated.

    Args:
        intended_use: What the model is for, on what data, and who uses it.
        limitations: Where it is known or expected to fail.
        label_provenance: Who or what made the labels, and how they were checked.
    """

    intended_use: str = ""
    limitations: str = ""
    label_provenance: str = ""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str):
                raise TypeError(f"A ModelCard's {name} is text, but got a {type(value).__name__}.")


class Traceability(Trace):
    """Writes `record.json`, and from it `report.html` and `report.pdf`, however the run ends.

    It reads every data set once before step 1, and warns of missing files, and if train, eval and test data overlap.
    `test` and `evaluate` add their results to the report in the folder. `fe verify` checks it later, and `fe diff`
    compares two.

    Args:
        save_path: The folder or URI. A new run moves the report in it to `previous/<number>`, and a resumed one goes
            on with it.
        extra_objects: Any object, list or dict to describe as well.
        card: A ModelCard.
        group: Keys such as "patient", whose values must not be shared between modes. Every data set needs them. A key
            called "group", and any that `split` grouped by, are checked anyway.
        max_samples: Read at most this many samples of each data set, evenly spaced. The report then says so.
        show_text: Also record comments, and the strings in code, arguments and errors that the run itself does not
            use. They may hold credentials, of which only the usual forms are then hidden.
    """

    def __init__(
        self,
        save_path: PathLike,
        extra_objects: Any = None,
        card: ModelCard | None = None,
        *,
        group: Keys = None,
        max_samples: int | None = None,
        show_text: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(card, ModelCard | None):
            raise TypeError(f"card takes a ModelCard(intended_use=..., ...), but got a {type(card).__name__}.")
        self.save_path, self.extra_objects, self.card = as_path(save_path, "save_path").absolute(), extra_objects, card
        if not isinstance(show_text, bool):
            raise TypeError(f"show_text is True or False, but got a {type(show_text).__name__}.")
        self.show_text = show_text
        self._groups = parse_keys(group, "group")
        self._limit = None if max_samples is None else check_count("max_samples", max_samples)
        self._hashes = FileHashes()
        self._record = self._found = new_record(self.save_path)
        self._run: dict[str, Any] | None = None
        """The `fit`, `evaluate` or `test` that is under way."""
        self._earlier: dict[str, Any] | None = None
        """After a resume, how the run first started."""
        self._writes: bool | None = None
        """Whether this run writes the report, or None until that is settled."""
        self._stages: list[list[Stage]] = []
        """Those of each model's training."""
        self._missing: list[str] = []
        self._clock = 0.0
        self._code = None
        with self._attempt("the script"):  # Now, since a worker process has another command line.
            self._code = provenance.describe_code()
        self._scratch = rerun.scratch_folder()

    def _bind(self) -> None:
        if self._scratch:
            rerun.redirect(all_values(self.system.engine.plan.traces.given), self._scratch)

    def on_begin(self, data: Data) -> None:
        with self._hiding():
            self._begin()
        check_groups(self._found["data"], self._groups)
        if self._missing:
            warn("\n".join([*self._missing, "Restore those files, or leave their samples out."]))
        if findings := (self._found["leakage"] or {}).get("findings"):
            warn("\n".join(["Data leakage, which makes results look too good.", *map(finding_text, findings)]))
        if self._writes:
            self._write_start()

    def _start(self, previous: Previous) -> None:
        """Set the folder's report aside, unless it is this run's. That of a finished run is left as it is."""
        record, earlier, engine = self._record, self._earlier, self.system.engine
        kept = self._existing() if earlier else None
        if not (kept and earlier and kept["fit"] and _is_same_run(kept, earlier)):
            set_aside(self.save_path, previous)
        else:
            end = kept["fit"]
            is_whole = end["status"] in ("completed", "stopped") and end["step"] == self.system.global_step
            if engine.replayed and is_whole and len(kept["resumes"]) == len(engine.resumes):
                self._writes = False
                return
            if _trained_on(kept) != _trained_on(record):  # The weights owe something to that data too.
                end = {**end, "data": [{**one, "files": {}} for one in kept["data"]], "leakage": kept["leakage"]}
            record["evaluations"] = [{**run, "outdated": True} for run in kept["evaluations"]]
            record["exports"] = kept.get("exports", [])
            record["earlier_ends"] = [*kept.get("earlier_ends", ()), end]
        self._writes = True
        with self._attempt("the resumes"):
            self._note_resumes()
        self._write_start()

    def _write_start(self) -> None:
        with self._attempt("the start of the run"):  # What is left if the process is killed.
            write_report(self.save_path, self._record, pdf=False)

    def _files(self) -> list[Location]:
        return [self.save_path / name for name in FILES]

    def on_close(self, error: BaseException | None) -> None:
        try:
            # A resume that is refused, or fails before its first step, leaves the run's report alone.
            in_vain = self.system.engine.resumed or isinstance(error, CheckpointError)
            if self._writes is None and in_vain and (self.save_path / RECORD).exists():
                return
            if self._writes is False or isinstance(error, LeaseLost):
                return
            if self._run is None:
                with self._hiding():
                    self._begin()
            if not self._writes:
                set_aside(self.save_path, Previous())
            self._finish(error)
            write_report(self.save_path, self._record)
        except Exception as fault:
            if error is None:
                fault.add_note(f"The run itself has finished, but its report could not be written to {self.save_path}.")
                raise
            print(f"Traceability could not write its report: {describe_error(fault)}", file=sys.stderr)
            return
        finally:
            self._run = self._earlier = self._writes = None
        message = f"Report written to {self.save_path / HTML}"
        if self.system.engine.verbose == 2:
            print(f"FastEstimator-{type(self).__name__}: {message}", flush=True)
        else:
            say(self, message)

    def state_dict(self) -> dict[str, Any]:
        starts = [model.get("start") for model in self._record["models"]]
        first = self._earlier or (
            self._run and {"started": self._run["started"], "starts": starts, **_marks(self._record)}
        )
        return {**first, "stages": [list(stages) for stages in self._stages]} if first else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._earlier = dict(state) or None
        self._stages = [list(stages) for stages in state.get("stages", ())]

    @contextmanager
    def _hiding(self) -> Iterator[None]:
        """Within the block, whatever is described shows only the text that this run uses."""
        names = [source["name"] for model in self._found["models"] for source in model.get("sources", ())]
        for entry in self._found["data"]:
            names += [*entry["keys"], entry["ds_id"] or ""]
        with showing(visible_text(self.system, names)):
            yield

    def _note_stages(self) -> None:
        models = self.system.network.runtime.models()
        self._stages += [[] for _ in range(len(models) - len(self._stages))]
        with self._attempt("the rates and frozen weights"):
            for stages, model in zip(self._stages, models, strict=False):
                note_stage(stages, model, self.system)

    def _known(self, model: object, name: str) -> list[KnownWeights]:
        """The best and the final weights of the training that the report tells of."""
        record = self._record
        if not self._run and not check_files(self.save_path):
            with suppress(ValueError):  # It is of a later format.
                record = read_record(self.save_path / RECORD)
        described = (one for one in record["models"] if one["name"] == name)
        return [KnownWeights(**known) for one in described for known in one.get("known_weights", ())]

    def _begin(self) -> None:
        system, folder = self.system, self.save_path
        mode, self._clock, self._earlier = system.mode, time.monotonic(), None
        kept = None if mode == "train" else self._existing()
        if mode != "train":
            if not kept:
                set_aside(folder, Previous())
            self._writes = True
        run: dict[str, Any] = {"status": "running", "error": None, "started": now(), "ended": None, "seconds": None}
        self._run, self._record = run, new_record(folder)
        found = self._found = self._record
        self._describe()
        if mode == "train":
            found["fit"], self._stages = run, []
            return
        self._record = record = kept or found
        with self._attempt("the weights"):
            run["tested"] = mark_foreign(which_weights(system), system, record)
            run["weights"] = {name: one["sha256"] for name, one in run["tested"].items()}
        # Data and code are listed again only where they are no longer those of the training.
        again = {name: found[name] if found[name] != record[name] else None for name in ("data", "leakage")}
        run |= {"mode": mode, "metrics": {}, "weights": run.get("weights", {}), **again, "code": _marks(found)["code"]}
        run |= {"seed": found["seed"], "settings": found["settings"]}
        run["parts"] = collect.parts_used(found["parts"], found["phases"])
        drawn = {phase["label"]: phase for phase in record["phases"]}
        run["phases"] = [phase for phase in found["phases"] if drawn.get(phase["label"], phase) != phase]
        record["format_version"] = found["format_version"]
        record["evaluations"].append(run)
        record["phases"] += [phase for phase in found["phases"] if phase["label"] not in drawn]
        record["problems"] = list(dict.fromkeys([*record["problems"], *found["problems"]]))

    def _existing(self) -> Record | None:
        """The record in the folder, unless it was changed: writing it again would make that look genuine."""
        finish_writing(self.save_path)
        if not (self.save_path / RECORD).exists():
            return None
        if faults := check_files(self.save_path):
            names = ", ".join(faults)
            warn(
                f"The report in {self.save_path} was changed ({names}), so it moves to `previous` and a new one starts."
            )
            return None
        return read_record(self.save_path / RECORD)

    def _describe(self) -> None:
        system, record, network = self.system, self._record, self.system.network
        name = system.experiment_name
        record |= {
            "name": None if name is None else str(name),
            "seed": get_seed() if system.engine.seed is None else system.engine.seed,
            "shows_text": self.show_text,
        }
        record["card"] = self.card and dataclasses.asdict(self.card)
        if self._code is None:
            record["problems"].append("The script could not be read.")
        with self._attempt("the imported modules"):
            self._code = self._code and provenance.with_imports(self._code)
        script = self._code and self._code["script"]
        parts: dict[str, Callable[[], Any]] = {
            "code": lambda: self._code and provenance.hide_code(self._code),
            "settings": lambda: collect.describe_settings(system),
            "parts": lambda: collect.describe_parts(system),
            "phases": lambda: describe_phases(system),
            "git": lambda: provenance.describe_git(os.path.dirname(script) if script else os.getcwd()),
            "packages": provenance.describe_packages,
            "machine": lambda: provenance.describe_machine(system),
            "extra_objects": lambda: collect.describe_extras(self.extra_objects),
        }
        for name, model in named_models(network).items():
            with self._attempt(f"model {name!r}"):
                record["models"].append({**describe_model(name, model, network), "start": start_of(model)})
        with self._attempt("the data"):
            scans = scan_data(system, self._groups, self._limit, self._hashes)
            record["data"] = [scan.entry for scan in scans]
            record["leakage"] = find_leakage(scans)
            self._missing = [scan.missing_text() for scan in scans if scan.missing]
        with self._hiding():  # Now with the data's keys and the names of pretrained models.
            for part, make in parts.items():
                with self._attempt(f"the {part}"):
                    record[part] = make()

    def _finish(self, error: BaseException | None) -> None:
        system, record, run = self.system, self._record, self._run or {}
        status = status_of(system, error)
        run |= {"status": status, "ended": now(), "seconds": round(time.monotonic() - self._clock, 1)}
        with self._hiding():
            run["error"] = describe_error(error) if error and status in ("failed", "interrupted") else None
        run |= {"epoch": system.epoch_idx, "step": system.global_step}
        if record["fit"] is run:
            run |= {"pass": system.pass_idx, "timed_out": system.engine.timed_out}
        elif run["mode"] == "test":
            with self._attempt("the requirements"):
                run |= collect.describe_verdicts(system)
        with self._attempt("the skipped samples"), self._hiding():
            for plain in collect.describe_skipped(system):
                record["skipped"] += [plain] if record["fit"] is run or plain not in record["skipped"] else []
        history = {}
        with self._attempt("the history"):
            history = collect.describe_history(system.summary)
            for name, summaries in system.custom_graphs.items():
                curves = [{"name": str(one.name), "history": collect.describe_history(one)} for one in summaries]
                record["graphs"][str(name)] = curves
        if record["fit"] is not run:
            with self._attempt("the test report"):
                tie_test(run, system, self.save_path)
            latest = {key: points[-1] for key, points in history.get(run["mode"], {}).items() if key != "epoch"}
            if status == "completed":
                run["metrics"] = {key: value for key, (step, value) in latest.items() if step == system.global_step}
            return
        record["history"] = history
        with self._attempt("the final weights"):
            self._note_ends(finished=status in ("completed", "stopped"))
        with self._attempt("the saved weights"):
            files = [
                path.absolute() for trace in all_values(system.engine.plan.traces.given) for path in saved_by(trace)
            ]
            digests = self._hashes.of(map(as_text, files))
            numbers = {folder: last_number(folder) for folder in {path.parent for path in files}}
            files = [path for path in files if digests[as_text(path)]]
            record["saved"] = {str(path): digests[as_text(path)] for path in files}
            record["saved_after"] = {str(path): numbers[path.parent] for path in files}

    def _note_ends(self, finished: bool) -> None:
        """Note how each model was trained, and which weights it holds."""
        system = self.system
        models, held = named_models(system.network), which_weights(system)
        specs = [trace.__fe_spec__() for trace in all_values(system.engine.plan.traces.given)]
        stages = dict(zip(models, self._stages, strict=False))
        for entry in self._record["models"]:
            model, weights = models[name := entry["name"]], held[name]
            known = [one for spec in specs if spec.weights for one in spec.weights(model, name)]
            if finished and weights["text"].startswith("final"):
                known.append(KnownWeights(weights["sha256"], system.epoch_idx, is_averaged(model, specs), None))
            entry |= {"final_weights": weights["sha256"], "final_text": weights["text"] if finished else None}
            entry |= {"known_weights": [dataclasses.asdict(one) for one in known], "stages": stages.get(name, [])}
            entry["trainable"] = max((stage["trainable"] for stage in entry["stages"]), default=entry["trainable"])
            entry["shortcuts"] = handle_of(model).shortcuts()

    def _note_resumes(self) -> None:
        record, earlier = self._record, self._earlier
        record["resumes"] = [dict(resume) for resume in self.system.engine.resumes]
        if not earlier:
            return
        record["fit"]["started"] = earlier["started"]
        firsts = earlier["initial_weights"]
        for model, in_order in zip(record["models"], [*firsts.values(), *[None] * len(record["models"])], strict=False):
            model["initial_weights"] = firsts.get(model["name"], in_order)  # An automatic name may have changed.
        for model, start in zip(record["models"], earlier.get("starts", ()), strict=False):
            model["start"] = start
        marks = _marks(record)
        for part, is_same in (("code", same_code), ("data", same_hashes)):
            if not is_same(marks[part].values(), earlier[part].values()):
                record["problems"].append(
                    f"The {part} changed between the first start of this run and its last resume."
                )

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        """Note in the record what could not be described, and go on."""
        try:
            yield
        except Exception as error:
            self._record["problems"].append(f"Could not describe {what}: {describe_error(error)}")

    def __fe_spec__(self) -> TraceSpec:
        return replace(
            super().__fe_spec__(),
            priority=Priority.REPORT,
            folders=(self.save_path,),
            files=self._files,
            on_start=self._start,
            bind=self._bind,
            on_export=lambda path, system: recording_export(path, system, self.save_path, self._run and self._record),
            on_trained=self._note_stages,
            weights=self._known,
            shows_text=self.show_text,
        )


def _marks(record: Record) -> dict[str, dict[str, Any]]:
    """The hashes that tell whether a later process has the same start."""
    return {
        "initial_weights": {model["name"]: model["initial_weights"] for model in record["models"]},
        "code": dict(record["code"]["files"]) if record["code"] else {},
        "data": {entry["label"]: entry["fingerprint"] for entry in record["data"]},
    }


def _trained_on(record: Record) -> list[str | None]:
    return [entry["fingerprint"] for entry in record["data"] if entry["mode"] != "test"]


def _is_same_run(record: Record, earlier: Mapping[str, Any]) -> bool:
    """Whether `record` is of the run that first started as `earlier` says."""
    ours, theirs = (sorted(marks["initial_weights"].values(), key=str) for marks in (_marks(record), earlier))
    return record["fit"]["started"] == earlier["started"] and ours == theirs
