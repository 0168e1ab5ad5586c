"""The backward pass and the optimizer step."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fe._collective import ALONE, Group
from fe._core.errors import GraphError, NonFiniteError, check_choice, check_count
from fe._core.keys import Keys
from fe._core.part import made_at
from fe._plan.spec import SAMPLES, SUM, OpSpec, Update
from fe.backend._accumulator import Contribution, Term, read_slot
from fe.backend._dispatch import handle_of
from fe.backend._framework import Invoke, Tensor, Values, invoke_directly
from fe.backend._placement import Backward, Gradients, Placement, Plain, Share, placement_of
from fe.backend._update import Updater
from fe.backend.training import pair_gradients
from fe.op.tensorop._counts import Mixed, counted_mean, has_sum, named_count, parts_of
from fe.op.tensorop._replay import replay
from fe.op.tensorop._scope import Scope
from fe.op.tensorop.model._reduction import Reduction, reduction_of, scorer
from fe.op.tensorop.model._weighing import Weighing
from fe.op.tensorop.model.model import built_handle
from fe.op.tensorop.tensorop import TensorOp


class UpdateOp(TensorOp):
    """Takes the gradient of the mean of a loss, and steps the model's optimizer.

    Gradients are always those at the weights of the forward pass. A ModelOp after an UpdateOp sees the new weights.
    A Keras model's own losses, such as regularizers, are added for the gradient but not to the logged value.

    Args:
        model: A model from `fe.build`.
        loss_name: The key of the loss.
        gradients: The key of gradients to use instead, one for each trainable weight, as from a GradientOp.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        merge_grad: Step once in this many batches, as if they were one large batch.
        defer: Change the weights at the end of the step, or of the control op that holds this one.
        clip_norm: Scale the model's gradients down so that their joint L2 norm is at most this.
        clip_value: Hold each element of the gradients within plus and minus this, before `clip_norm`.
        on_nonfinite: A NaN or infinite loss or gradient never reaches the weights. "raise" then stops the run with
            a NonFiniteError; "skip" leaves the batch out, and counts it in `skipped`.
        count: What the loss is a mean over, by which batches are weighed in `merge_grad`, across workers and in the
            epoch's mean. It is the key of a number of tokens or pixels, or of a mask; the key of another loss, whose
            count this one shares; "samples"; or "sum" for a loss that sums. Built-in losses know their own, and
            `merge_grad` finds out for itself that a loss sums.
        log_norm: A key under which log steps record the gradients' joint L2 norm in the latest update, before clipping.
    """

    needs_gradients = True

    def __init__(
        self,
        model: Any,
        loss_name: str,
        gradients: str | None = None,
        mode: Keys = "train",
        ds_id: Keys = None,
        merge_grad: int = 1,
        defer: bool = False,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        on_nonfinite: str = "raise",
        count: str | None = None,
        log_norm: str | None = None,
    ) -> None:
        if not isinstance(loss_name, str):
            raise TypeError(f"loss_name is one key, but got {loss_name!r}. Add several losses up in an op before this.")
        for name, bound in (("clip_norm", clip_norm), ("clip_value", clip_value)):
            if bound is not None and not bound > 0:
                raise ValueError(f"{name} must be positive, or None for no clipping, but got {bound}.")
        if not isinstance(count, str | None):
            raise TypeError(f"count is a key, such as 'tokens', or else 'samples' or 'sum', but got {count!r}.")
        if not isinstance(log_norm, str | None):
            raise TypeError(f"log_norm is the key to log, such as 'grad_norm', but got {log_norm!r}.")
        keys = [key for key in (gradients, loss_name, None if count in (SAMPLES, SUM) else count) if key is not None]
        super().__init__(keys if len(keys) > 1 else loss_name, None, mode, ds_id)
        self._handle = built_handle(model, self)
        if not self._handle.optimizers():
            raise ValueError(
                f"Model {model.model_name!r} has no optimizer. Give fe.build an optimizer_fn, like 'adam'."
            )
        self.model, self.loss_name, self.gradients, self.defer = model, loss_name, gradients, defer
        self.on_nonfinite = check_choice("on_nonfinite", on_nonfinite, ("raise", "skip"))
        self.merge_grad, self.count = check_count("merge_grad", merge_grad), count
        self.log_norm = log_norm
        self._updater = Updater(self._handle.framework, self.merge_grad, clip_norm, clip_value, bool(log_norm))
        self._needs_closure = False

    @property
    def skipped(self) -> int:
        """How many batches were left out because their loss or gradient was not finite."""
        return read_slot(self._updater.faults)

    @property
    def pending(self) -> int:
        """How many batches `merge_grad` has summed, but not yet applied."""
        return self._updater.pending

    def take_norm(self) -> float | None:
        """With `log_norm`, the norm of the latest update, if there was one since the last call."""
        return self._updater.take_norm()

    def flush(self, group: Group = ALONE) -> None:
        """Apply the `pending` batches, if any, as one update of the model's current optimizer. Call it between steps.

        Args:
            group: The workers or replicas of the run that is in progress. Every worker must make the call.
        """

        def apply(inputs: Values, samples: float, invoke: Invoke) -> tuple[Values, Values]:
            group.once(lambda: self._updater.apply_sums(self._handle, placement_of(self._handle, group)))
            return {}, {}

        if self.pending:
            self._prepare()
            with self._handle.framework.paused(None):
                group.spread(apply, lambda *_: {})({}, 1.0, invoke_directly)

    def get_fe_models(self) -> set[Any]:
        return {self.model}

    def get_fe_loss_keys(self) -> set[str]:
        return {self.loss_name}

    def state_dict(self) -> dict[str, Any]:
        return self._updater.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._updater.load_state_dict(state)

    def __fe_spec__(self) -> OpSpec:
        merges, raises = self.merge_grad > 1, self.on_nonfinite == "raise"
        faults = self._updater.faults.get
        update = Update(
            self.loss_name, self.count, merges, raises, faults, self._fault, self.flush, lambda: self.pending
        )
        return OpSpec(update=update, prepare=self._prepare, on_placed=self._lay_out, begin_scope=self._begin_scope)

    def _lay_out(self) -> None:
        self._updater.lay_out(handle_of(self.model))

    def _prepare(self) -> None:
        self._handle = handle_of(self.model)
        self._updater.prepare(self._handle)
        self._needs_closure = self._updater.stepping.needs_closure(self._handle)
        if self._needs_closure and self.merge_grad > 1:
            raise self._no_closure("on batches that merge_grad has let go. Use a larger batch, and merge_grad=1")
        if self._needs_closure and placement_of(self._handle, ALONE).is_sharded:
            raise self._no_closure("on a sharded model. Use another optimizer, or train without sharding")
        if self._needs_closure and self._handle.record.scaler:
            raise self._no_closure("under the loss scale of float16. Use mixed_precision='bfloat16'")

    def _begin_scope(self, scope: Scope) -> None:
        if not scope.call.warmup and (statistics := self._handle.statistics()):
            scope.statistics[id(self.model)] = self._handle.read(statistics)
        if scope.trail is None and (self._needs_closure or (scope.call.dry_run and self.merge_grad > 1)):
            scope.trail = []

    def forward(self, data: Any, state: Mapping[str, Any]) -> None:
        scope: Scope | None = state.get("_scope")
        if scope is None:
            self._prepare()
        elif scope.call.dry_run and scope.call.dry_run.probe:
            return
        handle, framework = self._handle, self._handle.framework
        warmup = scope.call.warmup if scope else state.get("warmup")
        values = dict(zip(self.inputs, data, strict=True)) if self.in_list else {self.loss_name: data}
        loss, given = values[self.loss_name], values.get(self.gradients)  # type: ignore[arg-type]
        if not framework.is_tensor(loss):
            raise self._no_gradient(f"it is a {type(loss).__name__}, not a tensor")
        count = self._count_of(values, scope)
        if not (variables := handle.trainable()):  # All of it is frozen.
            return
        batch = self._differentiate(variables, loss, given, count, state, retain=scope.retain if scope else True)
        if self.merge_grad > 1 and self.count is None and scope:
            outline = sorted(scope.call.counters), [part.count is None for part in parts_of(count)]
            batch.unit = zlib.crc32(repr(outline).encode()) >> 9
        again = self._closure(scope, loss, given, count) if self._needs_closure else None
        if warmup:
            if scope and scope.call.dry_run:
                scope.call.dry_run.protect(handle)
                scope.call.trials.setdefault(id(self), functools.partial(self._try, scope, loss, count, batch, again))
            if scope and scope.retain and not self.defer:
                scope.waiting.append(lambda: scope.undo.append(self._updater.stepping.refuse_recomputing(handle)))
            return
        group, applied = (scope.call.group, scope.applied) if scope else (ALONE, 0)

        def submit() -> None:
            fresh = scope is not None and scope.applied == applied
            sound = self._updater.submit(handle, placement_of(handle, group), batch, again, fresh)
            if scope and sound is not True and id(self.model) in scope.statistics:
                self._keep_statistics(sound, scope.statistics[id(self.model)])

        update = functools.partial(group.once, submit)
        if self.defer and "deferred" in state:
            state["deferred"].setdefault(handle.name, []).append(update)
        elif scope:
            scope.waiting.append(update)
        else:
            with framework.paused(state.get("tape")):
                update()

    def _try(
        self, scope: Scope, loss: Tensor, count: Any, batch: Contribution, again: Callable[[], Contribution] | None
    ) -> None:
        """What a dry run does once all ops have run."""
        in_doubt = self.count is None and (count is None or isinstance(count, Mixed))
        if self.merge_grad > 1 and in_doubt and not len(loss.shape):
            self._try_reduction(scope, loss, count)
        self._updater.try_step(self._handle, placement_of(self._handle, ALONE), batch, again)

    def _count_of(self, values: Values, scope: Scope | None) -> Any:
        counts, framework = scope.call.counts if scope else {}, self._handle.framework
        count = counts.get(self.loss_name)
        if self.count is not None:
            count = named_count(framework, self.count, self.loss_name, values, counts)
            if scope and scope.call.warmup and framework.is_tensor(count) and not bool(framework.mean(count) >= 0):
                raise GraphError(f"A count is not negative or NaN, but {self.count!r} is. Check UpdateOp's count.")
        elif scope and id(self) in scope.call.summed:
            count = SUM
        if isinstance(count, Mixed) and (self.merge_grad > 1 or (scope and scope.call.group.replicas > 1)):
            self._check_mix(count)
        return count

    def _check_mix(self, count: Mixed) -> None:
        """Refuse a loss of differently counted parts that cannot be put together from several batches or workers."""
        if has_sum(count):
            raise self._unclear_sum()
        if any(part.carried for part in count.parts):
            place, fix = "inside a loop or branch of a TensorFlow graph", "Combine them after that op"
        elif self.gradients is not None and self.merge_grad > 1:
            place, fix = f"before its gradients {self.gradients!r} are taken", "Let UpdateOp take the gradients"
        else:
            return
        raise GraphError(
            f"The loss {self.loss_name!r} is made of means over different things, such as tokens and samples, {place}, "
            f"so merged batches or workers cannot weigh each by its own count. {fix}, or give UpdateOp "
            "count='samples', or count= the key of one of them."
        )

    def _differentiate(
        self, variables: Sequence[Tensor], loss: Tensor, given: Any, count: Any, state: Mapping[str, Any], retain: bool
    ) -> Contribution:
        """The whole batch's loss and gradients, from this replica's."""
        handle, framework, tape, scope = self._handle, self._handle.framework, state.get("tape"), state.get("_scope")
        samples, group, models = (scope.call.samples, scope.call.group, scope.models) if scope else (1.0, ALONE, ())
        loss, count = counted_mean(framework, loss, count)
        weighing, placement = Weighing(framework, group, samples, count), placement_of(handle, group)
        batch = Contribution(loss, (), (), weighing.samples, weighing.count, weighing.counts[0], weighing.summed)
        if handle.record.scaler and given is None:
            batch.scale = handle.record.scaler.factor.get()
        # A regularizer has a gradient whatever the loss is, which would hide a wrong loss from the warm-up.
        penalties = handle.penalties() if given is None else []
        if penalties and state.get("warmup"):
            penalties = []

        def backward(target: Tensor, retain: bool = True) -> Gradients:
            target = target if batch.scale is None else target * batch.scale
            return self._updater.stepping.gradients(handle, target, variables, tape, retain, models)

        if self.merge_grad > 1 and count is not None:
            apart = functools.partial(
                self._apart, placement, variables, Backward(backward, tape, Plain(batch.scale, True, models))
            )
            batch.terms = [Term(*apart(it.value, it.share), it.count) for it in weighing.pieces(loss, tape)]
            if penalties:  # They are means over samples, unlike the loss.
                batch.penalties, penalties = apart(sum(penalties[1:], penalties[0]), weighing.sample_share), []
        share = None
        if weighing.share is not None:  # The user's loss may be 0 / 0 where nothing counts.
            share = Share(lambda it: weighing.weighted(it, tape), None if self.count is None else weighing.share > 0)
            penalties = penalties and framework.scaled(penalties, weighing.sample_share)

        def of_loss(target: Tensor) -> Gradients:
            found = given
            if given is None:
                found = backward(sum(penalties, target), retain)
            elif share is not None:
                weighted = iter(framework.scaled(pair_gradients(variables, given, handle.name)[1], weighing.share))
                found = [None if gradient is None else next(weighted) for gradient in given]
            return found

        plain = Plain(batch.scale, retain, models) if given is None and not penalties else None
        batch.loss, gradients = placement.gradients(loss, variables, share, Backward(of_loss, tape, plain))
        if scope and id(self.model) in scope.call.passed_over:
            gradients = [framework.zeros_like(v) if g is None else g for v, g in zip(variables, gradients, strict=True)]
        batch.variables, batch.gradients = pair_gradients(variables, gradients, handle.name)
        if not batch.gradients:
            raise self._no_gradient("no gradient leads from it to the model's weights")
        return batch

    def _apart(
        self, placement: Placement, variables: Sequence[Tensor], backward: Backward, term: Tensor, share: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The weights that one `term` of the loss reaches, and their gradients. This replica has a `share` of it."""
        own = None if share is None else Share(lambda it: self._handle.framework.scaled([it], share)[0])
        return pair_gradients(variables, placement.gradients(term, variables, own, backward)[1], self._handle.name)

    def _try_reduction(self, scope: Scope, loss: Tensor, count: Any) -> None:
        """In a dry run, find out whether the loss is a sum. Refuse one that cannot be merged without a `count`."""
        framework, size = self._handle.framework, int(scope.call.samples)
        if not (size and scope.call.dry_run):
            return
        with scope.running_again() as run:
            found = reduction_of(scorer(framework, scope.trail or (), loss, size, run), size)
        if found is Reduction.SUM:
            scope.call.dry_run.summed.add(id(self))
        elif found is Reduction.SUM_AND_MORE:
            raise self._unclear_sum()
        elif found is Reduction.UNEVEN_MEAN and count is None:
            raise GraphError(
                f"The loss {self.loss_name!r} is {found.value}, so merge_grad cannot tell what a batch weighs. Give "
                "UpdateOp count= the key of that number or of a mask, or count='samples' to weigh by samples.\n"
                f"{made_at(self)}"
            )

    def _unclear_sum(self) -> GraphError:
        return GraphError(
            f"The loss {self.loss_name!r} is made of a sum and of something else, so it is unclear how that of "
            "several batches or workers adds up. Make all its parts means, or give UpdateOp count='sum' to add "
            "it up, or count='samples' to average it."
        )

    def _closure(self, scope: Scope | None, loss: Tensor, given: Any, count: Any) -> Callable[[], Contribution]:
        """The function that takes this batch's loss and gradients anew, at the weights of the moment."""
        if scope is None or scope.trail is None:
            raise self._no_closure("outside the ops of a Network. List the UpdateOp there, after its loss")
        parts = count.parts if isinstance(count, Mixed) else ()

        def again() -> Contribution:
            with scope.running_again() as run:
                wanted = [loss, given, *(part.value for part in parts)]
                new_loss, new_given, *values = replay(scope.trail or (), wanted, run)
                new = Mixed(tuple(p._replace(value=v) for p, v in zip(parts, values, strict=True))) if parts else count
                return self._differentiate(self._handle.trainable(), new_loss, new_given, new, scope.state, True)

        return again

    def _no_closure(self, reason: str) -> GraphError:
        return GraphError(
            f"{type(self._handle.optimizer).__name__}, the optimizer of model {self._handle.name!r}, needs a closure "
            f"that computes the loss again. UpdateOp cannot do that {reason}."
        )

    def _keep_statistics(self, sound: Any, before: Sequence[Tensor]) -> None:
        """Undo what a batch that was not sound did to the batch-norm statistics."""
        handle = self._handle
        statistics = handle.statistics()
        now = handle.read(statistics)
        handle.assign(
            statistics, [handle.framework.where(sound, new, old) for new, old in zip(now, before, strict=True)]
        )

    def _no_gradient(self, reason: str) -> GraphError:
        return GraphError(
            f"The loss {self.loss_name!r} does not depend on model {self._handle.name!r}, which UpdateOp should train "
            f"with it: {reason}. Check that it is computed from this model's output, with no detach, argmax, NumPy or "
            "gradients=False between them. Values enter and leave a loop that holds an UpdateOp detached, so such a "
            "loop must hold the ModelOp and the loss too."
        )

    def _fault(self, where: str) -> NonFiniteError:
        """The error for a batch that was not sound. The count starts again, so that a later run can go on."""
        self._updater.faults.set(0)
        return NonFiniteError(
            f"The loss {self.loss_name!r} or its gradient is NaN or infinite {where}, so model {self._handle.name!r} "
            "was not updated. Look for NaN in the data, lower the learning rate, or give UpdateOp a clip_norm. "
            "To leave such batches out, pass on_nonfinite='skip'."
        )
