"""The backward pass and the optimizer step."""

from collections.abc import Mapping, Sequence
from typing import Any

from fe._collective import ALONE
from fe._core.errors import GraphError, NonFiniteError, check_choice, check_count
from fe._core.keys import Keys
from fe.backend._dispatch import handle_of
from fe.backend._framework import Tensor
from fe.backend._update import Updater, over_all_replicas, read_slot, share_of_batch
from fe.backend.training import pair_gradients
from fe.op.tensorop._scope import Scope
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
    """

    needs_gradients = True
    _updates = True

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
    ) -> None:
        if not isinstance(loss_name, str):
            raise TypeError(f"loss_name is one key, but got {loss_name!r}. Add several losses up in an op before this.")
        for name, bound in (("clip_norm", clip_norm), ("clip_value", clip_value)):
            if bound is not None and not bound > 0:
                raise ValueError(f"{name} must be positive, or None for no clipping, but got {bound}.")
        super().__init__(loss_name if gradients is None else [gradients, loss_name], None, mode, ds_id)
        self._handle = built_handle(model, self)
        if not self._handle.optimizers():
            raise ValueError(
                f"Model {model.model_name!r} has no optimizer. Give fe.build an optimizer_fn, like 'adam'."
            )
        self.model, self.loss_name, self.gradients, self.defer = model, loss_name, gradients, defer
        self.on_nonfinite = check_choice("on_nonfinite", on_nonfinite, ("raise", "skip"))
        self._updater = Updater(self._handle.framework, check_count("merge_grad", merge_grad), clip_norm, clip_value)

    @property
    def skipped(self) -> int:
        """How many batches were left out because their loss or gradient was not finite."""
        return read_slot(self._updater.faults)

    def get_fe_models(self) -> set[Any]:
        return {self.model}

    def get_fe_loss_keys(self) -> set[str]:
        return {self.loss_name}

    def state_dict(self) -> dict[str, Any]:
        return self._updater.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._updater.load_state_dict(state)

    def _prepare(self) -> None:
        self._handle = handle_of(self.model)
        self._updater.prepare(self._handle)

    def _begin_scope(self, scope: Scope) -> None:
        if not scope.call.warmup and (statistics := self._handle.statistics()):
            scope.statistics[id(self.model)] = self._handle.read(statistics)

    def forward(self, data: Any, state: Mapping[str, Any]) -> None:
        handle, framework = self._handle, self._handle.framework
        scope: Scope | None = state.get("_scope")
        given, loss = data if self.gradients else (None, data)
        if not framework.is_tensor(loss):
            raise self._no_gradient(f"it is a {type(loss).__name__}, not a tensor")
        loss = framework.mean(loss)
        variables = handle.trainable()
        if not variables:  # All of it is frozen.
            return
        scaler = None if self.gradients else handle.record.scaler
        samples, group = (scope.call.samples, scope.call.group) if scope else (1.0, ALONE)
        share = None
        if group.replicas > 1:
            share, samples = share_of_batch(framework, group, samples)
        if given is None:
            # A regularizer has a gradient whatever the loss is, which would hide a wrong loss from the warm-up.
            target = sum([] if state.get("warmup") else handle.penalties(), loss)
            target = target * scaler.factor.get() if scaler else target
            if share is not None:  # Before the backward pass, which synchronized batch norm takes across replicas.
                (target,) = framework.scaled([target], share)
            given = framework.gradients(target, variables, state.get("tape"), retain=scope.retain if scope else True)
        elif share is not None:
            weighted = iter(framework.scaled(pair_gradients(variables, given, handle.name)[1], share))
            given = [None if gradient is None else next(weighted) for gradient in given]
        if scope and id(self.model) in scope.call.passed_over:
            given = [framework.zeros_like(v) if g is None else g for v, g in zip(variables, given, strict=True)]
        if share is not None:
            with framework.paused(state.get("tape")):
                loss, given = over_all_replicas(framework, group, loss, variables, given)
        variables, gradients = pair_gradients(variables, given, handle.name)
        if not gradients:
            raise self._no_gradient("no gradient leads from it to the model's weights")
        if state.get("warmup"):
            return

        def submit() -> None:
            sound = self._updater.submit(handle, loss, variables, gradients, samples, scaler)
            if scope and sound is not True and id(self.model) in scope.statistics:
                self._keep_statistics(sound, scope.statistics[id(self.model)])

        def update() -> None:
            group.once(submit)

        if scope is None:
            self._prepare()
        if self.defer and "deferred" in state:
            state["deferred"].setdefault(handle.name, []).append(update)
        elif scope:
            scope.waiting.append(update)
        else:
            with framework.paused(state.get("tape")):
                update()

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
