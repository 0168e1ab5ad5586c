"""Saving a `fit` when its checkpoint policy says so, and going on from what was saved."""

import datetime
import math
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

from fe._core.errors import CheckpointError, warn
from fe._engine.bases import Bases
from fe._engine.identify import identify
from fe._engine.parts import PROGRESS, RunParts
from fe._engine.resume import plan_resume, remember
from fe._engine.workers.whole import whole_models
from fe._engine.workers.writers import Writers
from fe._plan.run import Stage
from fe._plan.spec import CheckpointPolicy
from fe._state.adapt import refusal
from fe._state.codec import pack, unpack
from fe._state.identity import Identity
from fe._state.progress import Progress
from fe._state.signals import HeldSignals, leave
from fe._state.snapshot import Snapshot, State, restore
from fe._state.store import Checkpoint, Damaged, Store, name_of
from fe.dataset._foreign import is_data_loader
from fe.summary import System
from fe.trace.adapt import EMA


class Checkpoints:
    """The points of the loop at which a run may be saved. This one, for a run without a policy, does nothing."""

    def open(self) -> None:
        """Before the warm-up: find the checkpoint, and move the data and the progress to it."""

    def after_begin(self) -> None:
        """Once `on_begin` has run: restore the rest."""

    def after_epoch_begin(self) -> None: ...

    def after_step(self, move_cursor: Callable[[], None]) -> None:
        """`move_cursor` brings the progress up to date, which is needed only for a save."""

    def before_ending(self) -> None:
        """The run is about to do what a longer one would not."""

    def after_epoch_end(self) -> None: ...

    def after_end(self) -> None: ...

    def close(self, error: BaseException | None) -> None: ...


class SavedCheckpoints(Checkpoints):
    """Keeps the run in the directory of `policy`. All workers make the same calls, and the first has the files."""

    _identity: Identity

    def __init__(self, system: System, parts: RunParts, policy: CheckpointPolicy) -> None:
        self._system, self._engine, self._parts, self._policy = system, system.engine, parts, policy
        self._store: Store | None = None
        self._bases, self._writers = Bases(policy.directory, parts.models), Writers(system, policy.directory)
        self._signals: HeldSignals | None = None
        self._found: dict[str, Any] | None = None
        self._before_ending: int | None = None
        self._saved_marks: list[str] | None = None
        self._averages: dict[str, State] = {}
        self._warned: set[str] = set()
        self._due = math.inf

    # Resuming

    def open(self) -> None:
        engine, refused = self._engine, None
        engine.run_id = secrets.token_hex(8)
        with whole_models(self._system):
            try:
                if not engine.group.rank:
                    self._store = Store(self._policy.directory, self._policy.keep)
                    self._store.reads_parts = not engine.plan.network.sharded_placements()
                    self._found = self._find(self._store)
            except CheckpointError as error:
                refused = error
        if engine.group.size > 1:
            refused, sent = engine.group.broadcast((refused, pack(self._found)))
            self._found = unpack(sent)
        if refused:
            raise refused
        self._flags = {name: handle.own_flags() for name, handle in self._parts.models.items()}
        self._writers.open()
        self._found = self._found and self._writers.read(self._found, self._found.pop("parts"))
        if self._found:
            shared, ranks = (self._found["snapshot"][name] for name in ("shared", "ranks"))
            streams = ranks[engine.group.rank] if self._parts.presharded() and len(ranks) == engine.group.size else {}
            restore(self._parts.data(), {**shared, **{name: streams[name] for name in streams.keys() & shared.keys()}})
            engine.seed, engine.resumed = self._found["seed"], True
            engine.replayed = engine.plan.is_finished(engine.progress)

    def _find(self, store: Store) -> dict[str, Any] | None:
        system, policy, checkpoint = self._system, self._policy, store.newest()
        if checkpoint is None:
            self._identity = identify(system, self._parts)
            return None
        self._before_ending, self._engine.run_id = checkpoint.before_ending, checkpoint.about.get("run", "unnamed")
        if checkpoint.before_ending and self._trains_on(checkpoint):
            try:
                checkpoint, self._before_ending = store.read(checkpoint.before_ending), None
            except Damaged as fault:
                raise CheckpointError(
                    f"To train on, the run needs {name_of(checkpoint.before_ending or 0)} in {policy.directory}, "
                    f"which is damaged: {fault}. Copy it back from a backup."
                ) from None
        resume = plan_resume(system, self._parts, checkpoint, policy.directory, self._bases)
        if resume.changes and not policy.accept_changes:
            raise refusal(resume.changes, checkpoint.path, acceptable=True)
        self._identity = resume.identity
        return {
            "snapshot": vars(resume.snapshot),
            "seed": resume.identity.seed,
            "changes": [change._asdict() for change in resume.changes],
            "arithmetic": checkpoint.about.get("arithmetic") or checkpoint.about["setup"]["arithmetic"],
            "path": checkpoint.path,
            "parts": checkpoint.parts,
            "averages": resume.averages,
        }

    def _trains_on(self, checkpoint: Checkpoint) -> bool:
        progress = Progress()
        progress.load_state_dict(checkpoint.snapshot.shared[PROGRESS])
        return self._engine.plan.trains_on(progress)

    def after_begin(self) -> None:
        found, self._found = self._found, None
        if self._store:
            self._note_first_flags()
        if found:
            self._parts.restore(Snapshot(**found["snapshot"]))
            # The checkpoint may be that of a run which a trace on the first worker had stopped.
            self._system.stop_training = self._engine.group.broadcast(self._system.stop_training)
            self._announce(found)
            self._averages = found["averages"]
            if any(state["training"] for state in self._averages.values()) and not self._engine.replayed:
                self._leave_averages()
        self._signals = HeldSignals()
        self._restart_clock()

    def _note_first_flags(self) -> None:
        """What `on_begin` has frozen or let go counts as the script's doing, since it does so again at a resume."""
        for name, handle in self._parts.models.items():
            if "trainable" in (start := self._identity.models[name].start):
                flags = zip(start["trainable"], self._flags[name], handle.own_flags(), strict=False)
                start["trainable"] = "".join(first if now == before else "01"[now] for first, before, now in flags)

    def _leave_averages(self) -> None:
        """Give each model whose EMA has been dropped its raw weights, which the training goes on from."""
        for name, state in self._averages.items():
            EMA(self._parts.models[name].model).load_state_dict({**state, "training": True})
        self._averages = {}

    def _announce(self, found: dict[str, Any]) -> None:
        system, engine = self._system, self._engine
        done = f"step {system.global_step}, in epoch {system.epoch_idx}"
        done += f" of {system.total_epochs}" * bool(system.total_epochs)
        engine.replayed |= system.stop_training
        if found["changes"] or not engine.replayed:
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            changes = {"changes": found["changes"]} if found["changes"] else {}
            engine.resumes.append({"step": system.global_step, "epoch": system.epoch_idx, "time": now, **changes})
        for change in found["changes"]:
            self._say("Accepted a change of {what}, from {saved} to {current}".format(**change))
        if engine.replayed:
            limit = "steps" if system.global_step >= (engine.duration.steps or math.inf) else "epochs"
            how, advice = ("stopped early", "") if system.stop_training else ("finished", f" Raise `{limit}` to go on.")
            self._say(f"This run {how} at {done}, so nothing is left to train.{advice}")
            self._note_marks()
            return
        self._say(f"Resuming after {done}, from {found['path']}", always=True)
        current = self._arithmetic()
        moved = [
            f"the {key} was {old} and is {current[key]}"
            for key, old in found["arithmetic"].items()
            if current[key] != old
        ]
        if moved and self._store:
            warn(f"The last digits may differ from those of an unbroken run, since {', and '.join(moved)}.")

    # Saving

    def after_epoch_begin(self) -> None:
        if self._system.mode == "train":
            self._leave_averages()
        if self._system.stop_training:
            self._save()

    def after_step(self, move_cursor: Callable[[], None]) -> None:
        self._save_if(self._policy.every.at_step(self._system), move_cursor)

    def before_ending(self) -> None:
        self._before_ending = self._save()

    def after_epoch_end(self) -> None:
        progress, plan = self._engine.progress, self._engine.plan
        counted = self._policy.every.at_epoch(self._system) or plan.is_finished(progress) or self._engine.timed_out
        self._save_if(counted and progress.stage is Stage.EVALUATED)

    def after_end(self) -> None:
        with whole_models(self._system):  # A trace may have changed them since, as load_best_final does.
            if self._store and self._saved_marks and self._saved_marks != self._marks():
                final = {name: handle.weights_state() for name, handle in self._parts.models.items() if handle.built}
                self._store.add_final({name: self._bases.leave_out(name, weights) for name, weights in final.items()})

    def _save_if(self, counted: bool, move_cursor: Callable[[], None] = lambda: None) -> None:
        system, group = self._system, self._engine.group
        signal, late = (self._signals and self._signals.pending) or self._engine.signal, time.monotonic() >= self._due
        if group.size > 1:
            signal, late = (int(number) for number in group.most([signal, late]))  # type: ignore[assignment]
        if self._store:
            self._store.check()
        if counted or late or signal or system.stop_training:
            move_cursor()
            self._save()
        if signal:
            if self._store:
                self._store.wait()
            group.gather(None)  # A launcher ends all workers as soon as one has left.
            self._say(f"Saved step {system.global_step} in {self._policy.directory}. Run the script again to go on.")
            leave(signal)

    def _save(self) -> int | None:
        self._engine.plan.network.faults.settle()
        engine, spread = self._engine, self._writers.begin()
        snapshot, number, self._saved_marks = self._parts.capture(spread), None, None
        if self._store and snapshot:
            for name in self._parts.models.keys() & snapshot.shared.keys():
                snapshot.shared[name]["model"] = self._bases.leave_out(name, snapshot.shared[name]["model"])
            about = {"identity": self._identity.to_dict(), "arithmetic": self._arithmetic(), "run": engine.run_id}
            number = self._store.save(Checkpoint(about, snapshot, self._before_ending), spread)
            if engine.resumes or not self._policy.quiet:
                self._warn_of_limits()
        self._writers.write(spread, number)
        if self._system.stop_training or engine.timed_out or engine.plan.is_finished(engine.progress):
            self._note_marks()
        self._restart_clock()
        return number

    def close(self, error: BaseException | None) -> None:
        store, signals = self._store, self._signals
        try:
            self._writers.wait()
            if store:
                store.close(wait=not (signals and signals.hurried))
                if signals:
                    remember(self._policy.directory, self._system, self._parts, self._identity)
        finally:
            if signals:
                signals.restore()
        if signals and signals.pending and error is None:
            leave(signals.pending)

    def _note_marks(self) -> None:
        with whole_models(self._system):
            self._saved_marks = self._marks() if self._store else None

    def _marks(self) -> list[str]:
        return [handle.mark() for handle in self._parts.models.values()]

    def _restart_clock(self) -> None:
        self._due = time.monotonic() + 60 * (self._policy.every_minutes or math.inf)

    def _say(self, text: str, always: bool = False) -> None:
        if always or not self._policy.quiet:
            self._engine.say(f"FastEstimator-RestoreWizard: {text}")

    # What keeps a resume from being exact

    def _arithmetic(self) -> dict[str, Any]:
        """What changes the last bits of the numbers, but does not keep a run from going on."""
        network = self._engine.plan.network
        return {
            "number of threads": network.framework().threads(),
            "number of workers": self._engine.group.replicas,
            "number of GPUs": network.framework().num_gpus,
            **{f"{name} setting": value for name, value in vars(network.tuning).items() if name != "overlap"},
        }

    def _warn_of_limits(self) -> None:
        if new := sorted(self._parts.lost - self._warned):
            warn(
                f"RestoreWizard cannot save {', '.join(new)}: that is not plain data. If it changes during a run, "
                "define state_dict and load_state_dict."
            )
        if limits := [limit for limit in self._inexact_parts() if limit not in self._warned]:
            warn(f"A resumed run may differ from an unbroken one: {'; '.join(limits)}.")
        self._warned.update(new, limits)

    def _inexact_parts(self) -> Iterator[str]:
        for name, source in self._parts.sources.items():
            if source.is_replayed and not name.startswith("test"):
                yield (
                    f"the {name} is a {type(source.given).__name__}, which can only be read again from its start, and "
                    "must then give the same items"
                )
            elif (
                name.startswith("train")
                and is_data_loader(source.dataset)
                and getattr(source.dataset, "num_workers", 0) > 0
            ):
                yield (
                    f"the {name} is a {type(source.dataset).__name__} with workers, whose state leaves out their "
                    "random draws: move random transforms to the Pipeline's ops, or give the loader num_workers=0"
                )
        if ops := sorted(self._engine.plan.network.cache.stateful_draws()):
            yield f"the step draws from tf.random ({', '.join(ops)}), whose state TensorFlow hides: use keras.random"
