"""Give a script that tests or predicts without `fit` the weights of the run in its RestoreWizard's directory."""

import re
from collections.abc import Callable, Sequence

from fe._core.errors import CheckpointError, warn
from fe._engine.parts import RunParts
from fe._engine.resume import plan_resume
from fe._engine.warmup import make_weights
from fe._plan.run import RunPlan
from fe._plan.spec import Decision
from fe._state.adapt import refusal
from fe._state.snapshot import restore
from fe._state.store import Reader
from fe.backend._handle import ModelHandle
from fe.schedule.schedule import Scheduled, current_values
from fe.summary import System
from fe.trace import Trace

_OF_TRAINING = re.compile(r"seed$|shuffle$|batch size of |(max_)?\w+_steps_per_epoch$|model \d+: optimizer")
"""Changes that bear on how the weights came about, but not on what they mean."""


def load_trained(system: System, plan_fit: Callable[[], RunPlan], action: str) -> None:
    """Make sure that `action`, such as "test", does not use a model which its run has trained as it was built.

    Weights that this process has trained, or has loaded from a file other than the run's first, are left alone.
    """
    plan = plan_fit()
    policy, parts = plan.traces.checkpoint_policy(), RunParts(system)
    trained = {name: handle for name, handle in parts.models.items() if plan.network.loss_keys_of(handle.model)}
    if policy is None or all(handle.built and int(handle.record.updates.get()) for handle in trained.values()):
        return
    checkpoint = Reader(policy.directory).newest()
    if checkpoint is None:
        why = f"RestoreWizard finds no checkpoint in {policy.directory}"
        _untrained([handle.name for handle in trained.values() if _is_as_built(handle)], why, action)
        return
    if not all(handle.built for handle in trained.values()):
        make_weights(system)
        parts = RunParts(system)
    chosen = {name for name, handle in parts.models.items() if _was_chosen(handle, checkpoint.about)}
    if chosen >= trained.keys():
        return
    resume = plan_resume(system, parts, checkpoint, policy.directory)
    changes = [change for change in resume.changes if not _OF_TRAINING.match(change.what)]
    if not system.pipeline.get_modes() & {"train"}:
        changes = [change for change in changes if not re.search(r"of (train|eval) data", change.what)]
    if changes and not policy.accept_changes:
        raise refusal(changes, checkpoint.path, acceptable=True)
    added = [parts.models[name] for name in trained if name not in resume.snapshot.shared]
    _untrained([handle.name for handle in added if _is_as_built(handle)], f"it is not in {checkpoint.path}", action)
    for name, handle in parts.models.items():
        if name not in chosen and not _is_as_built(handle) and handle.mark() != resume.first_weights.get(name):
            raise CheckpointError(
                f"The script has changed the weights of model {handle.name!r} since fe.build, and {checkpoint.path} "
                f"holds trained ones, so it is not clear which {action} should use. For the run's, call fit first, "
                "which trains nothing if the run has finished. For others, use fe.backend.load_model."
            )
    indexed = {
        name: part for name, part in parts.data().items() if name not in parts.sources or not parts.sources[name].stream
    }
    restore(
        {name: part for name, part in (indexed | parts.learnt()).items() if name not in chosen}, resume.snapshot.shared
    )
    lasting = {
        name for name, trace in parts.traces.items() if isinstance(trace, Trace) and trace.__fe_spec__().outlives_fit
    }
    for saved in (resume.snapshot.shared, *resume.snapshot.ranks[:1]):
        restore({name: part for name, part in parts.trace_states().items() if name in lasting & saved.keys()}, saved)
    for name in resume.final.keys() - chosen:
        parts.models[name].load_weights_state(resume.final[name])
    for name in parts.models.keys() - chosen:
        parts.models[name].record.trained_mark = parts.models[name].mark()
    parts.load_history(resume.snapshot.history)
    plan.network.select_optimizers(system.pass_idx)
    system.engine.has_weights, system.engine.seed = True, resume.identity.seed
    system.engine.say(
        f"FastEstimator-RestoreWizard: Using the weights of step {system.global_step}, from {checkpoint.path}"
    )


def decide(system: System, traces: Sequence[Scheduled[Trace]], data_pass: int, action: str) -> dict[str, Decision]:
    """By key, the thresholds that `traces` have chosen for the weights that `action` is about to use."""
    specs = (trace.__fe_spec__() for trace in current_values(traces, data_pass) if isinstance(trace, Trace))
    decisions = filter(None, (spec.decide(system, data_pass, action) for spec in specs if spec.decide))
    return {decision.op.inputs[0]: decision for decision in decisions}


def _is_as_built(handle: ModelHandle) -> bool:
    record = handle.record
    if record.built_mark is None:  # It has made its weights since, if at all.
        return record.loaded_mark is None and not int(record.updates.get())
    return handle.mark() == record.built_mark


def _was_chosen(handle: ModelHandle, about: dict) -> bool:
    """Whether the model has weights that this process trained, or loaded from another file than the run began with."""
    if not handle.built:
        return False
    firsts = [entry["start"].get("weights") for entry in about.get("identity", {}).get("models", {}).values()]
    is_loaded = handle.mark() == handle.record.loaded_mark and handle.record.loaded_mark not in firsts
    return is_loaded or bool(int(handle.record.updates.get()))


def _untrained(untrained: list[str], why: str, action: str) -> None:
    if untrained:
        fact = f"Model {untrained[0]!r} has not been trained, and {why}"
        if action != "evaluate":
            raise CheckpointError(
                f"{fact}, so {action} would use the weights that it was built with. Call fit first, or load weights "
                "with fe.backend.load_model. If those weights are meant, use an Estimator without the RestoreWizard."
            )
        warn(f"{fact}, so these scores are of the weights that it was built with.")
