"""The forward pass."""

from collections.abc import Mapping, Sequence
from typing import Any

from fe._core.dialect import called_as_fastestimator
from fe._core.errors import GraphError, check_choice, did_you_mean
from fe._core.keys import Keys, to_list
from fe._core.nest import map_leaves
from fe._plan.spec import OpSpec
from fe.backend._dispatch import handle_of
from fe.backend._handle import ModelHandle
from fe.backend._input_spec import FeInputSpec
from fe.op.tensorop.tensorop import TensorOp

__all__ = ["ModelOp"]


def built_handle(model: Any, op: TensorOp) -> ModelHandle:
    """The handle of the model given to `op`, which must have come from `fe.build`."""
    handle = handle_of(model)
    if not hasattr(model, "model_name"):
        raise TypeError(
            f"{type(op).__name__} needs a model from fe.build, which gives it a name and an optimizer: "
            "model = fe.build(model_fn=lambda: ..., optimizer_fn='adam')"
        )
    return handle


def mode_of(model: Any, ops: Sequence[TensorOp], mode: str) -> str:
    """The mode of `model` among `ops`. It is "eval" throughout if only ModelOps with `trainable=False` use it."""
    users = [op for op in ops if not op.__fe_spec__().body and model in op.get_fe_models()]
    return "eval" if all(isinstance(op, ModelOp) and not op.trainable for op in users) else mode


def _check_packing(handle: ModelHandle, kwargs: Mapping[str, Any]) -> None:
    """transformers keeps packed documents apart only if it has neither a cache nor a padding mask."""
    positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
    cached = getattr(getattr(handle.model, "config", None), "use_cache", None)
    if cached is None or positions is None or len(positions.shape) != 2:
        return
    overlooks = cached if mask is None else len(mask.shape) == 2
    if overlooks and ((positions[:, :-2] > 1) & (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)).any():
        raise GraphError(
            f"The batch holds packed documents, which model {handle.name!r} would let attend to each other when it is "
            "called like this. Use CausalLM in place of this ModelOp."
        )


class ModelOp(TensorOp):
    """Calls a model.

    Args:
        model: A model from `fe.build`.
        inputs: One key or several. Several are separate arguments if the model takes that many, and else one list.
            A dict such as `{"input_ids": "ids"}` passes the key `ids` as the keyword `input_ids`.
        outputs: A key for each value that the model returns, then one for each of `intermediate_layers`. If it returns
            a dict or a structured output, keys pick fields by name; `{"logits": "y_pred"}` picks and renames.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        trainable: If False, dropout and batch norm act in train mode as they do in eval.
        gradients: If False, no gradient flows through this call, which saves time and memory.
        intermediate_layers: Layers whose outputs are wanted too, each as a name, an index among the top-level layers
            or the layer itself. In a file that takes ModelOp from `fastestimator`, an index counts nested layers too.
        local: The model looks across samples, other than by batch norm. See `TensorOp.local`.
    """

    def __init__(
        self,
        model: Any,
        inputs: Keys | Mapping[str, str] = None,
        outputs: Keys | Mapping[str, str] = None,
        mode: Keys = None,
        ds_id: Keys = None,
        trainable: bool = True,
        gradients: bool = True,
        intermediate_layers: Any = None,
        *,
        local: bool = False,
    ) -> None:
        self.local = check_choice("local", local, (True, False))
        self._keywords = list(inputs) if isinstance(inputs, Mapping) else None
        self._field_names = list(outputs) if isinstance(outputs, Mapping) else None
        super().__init__(
            list(inputs.values()) if isinstance(inputs, Mapping) else inputs,
            list(outputs.values()) if isinstance(outputs, Mapping) else outputs,
            mode,
            ds_id,
        )
        self._handle = built_handle(model, self)
        self.model, self.trainable, self.gradients = model, trainable, gradients
        is_one = not isinstance(intermediate_layers, list | tuple | None)  # A torch Sequential is iterable.
        layers = [intermediate_layers] if is_one else to_list(intermediate_layers)
        self.intermediate_layers = [self._handle.find_layer(layer, called_as_fastestimator()) for layer in layers]
        if layers and len(self.outputs) <= len(layers):
            raise GraphError(
                f"ModelOp has outputs {self.outputs} and {len(layers)} intermediate_layers. "
                "It needs a key for each value that the model returns, and then one for each of those layers."
            )

    def get_fe_models(self) -> set[Any]:
        return {self.model}

    def _prepare(self) -> None:
        self._handle = handle_of(self.model)

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        handle, framework, tape = self._handle, self._handle.framework, state.get("tape")
        inputs = list(data) if self.in_list else [data] if self.inputs else []
        kwargs = dict(zip(self._keywords, inputs, strict=True)) if self._keywords else {}
        args = [] if kwargs else handle.arrange(inputs)
        if getattr(self.model, "fe_input_spec", None) is None:
            handle.attach(fe_input_spec=FeInputSpec(kwargs or (inputs[0] if len(inputs) == 1 else inputs), self.model))
        training = self.trainable and state.get("mode") == "train"
        gradients = self.gradients
        try:
            if (scope := state.get("_scope")) and scope.call.dry_run:
                _check_packing(handle, kwargs)
                handle.check_call(args, kwargs)
                scope.call.dry_run.protect(handle)
                if probe := scope.call.dry_run.probe:
                    training, gradients = training and not probe.evaluates, gradients and probe.differentiates
            if gradients:
                output, tapped = handle.call(args, kwargs, training, self.intermediate_layers, tape)
            else:
                with framework.paused(tape):
                    output, tapped = handle.call(args, kwargs, training, self.intermediate_layers)
        except Exception as error:
            cause = (
                None if isinstance(error, GraphError) else handle.explain(dict(zip(self.inputs, inputs, strict=True)))
            )
            if cause:
                raise GraphError(f"Model {handle.name!r} cannot take its input: {cause}") from error
            raise
        values = [*self._split(output), *tapped]
        if not self.gradients:
            values = map_leaves(framework.detach, values)
        return values if self.out_list or len(values) != 1 else values[0]

    def _split(self, output: Any) -> Sequence[Any]:
        """The model's output as one value for each of its keys."""
        count = len(self.outputs) - len(self.intermediate_layers)
        if not self._handle.framework.is_tensor(output) and isinstance(output, Mapping):  # The first test is quicker.
            names = (self._field_names or self.outputs)[:count]
            if count == 1 and not self._field_names and names[0] not in output:
                return [output]
            for name in names:
                if name not in output:
                    raise GraphError(
                        f"Model {self._handle.name!r} returned the fields {list(output)}, without {name!r}."
                        f"{did_you_mean(name, output)} Pick them with outputs={{'field': 'key'}}."
                    )
            return [output[name] for name in names]
        if self._field_names:
            raise GraphError(
                f"outputs picks the fields {self._field_names}, but model {self._handle.name!r} returned a "
                f"{type(output).__name__}, which has none. Give outputs as a key or a list of keys."
            )
        values = output if isinstance(output, (list, tuple)) else [output]
        if len(values) != count:
            raise GraphError(
                f"Model {self._handle.name!r} returned {len(values)} value{'s' * (len(values) != 1)}, but its ModelOp "
                f"has {count} output{'s' * (count != 1)} for them: {self.outputs[:count]}. Give one key for each."
            )
        return values

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(prepare=self._prepare)
