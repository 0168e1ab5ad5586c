"""The forward pass of a causal language model, over padded or packed documents."""

import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from fe._core.errors import GraphError
from fe._core.keys import Keys
from fe.backend._framework import Tensor
from fe.backend._handle import ModelHandle
from fe.backend._input_spec import FeInputSpec
from fe.backend._labels import IGNORED
from fe.op.tensorop.model.model import ModelOp

__all__ = ["CausalLM"]

_SEPARATES: "weakref.WeakKeyDictionary[CausalLM, bool]" = weakref.WeakKeyDictionary()
"""Whether an op's model keeps packed documents apart. As an attribute, each dry run would forget it."""


class CausalLM(ModelOp):
    """Calls a Hugging Face causal language model, and pairs each token that is scored with the logits that predict it.

    A document ends where `position_ids` stops counting up. No document attends to another or predicts it, and padding
    with 0 is never scored. The model is tried out first: one that cannot keep documents apart is refused for packed
    batches, and one that looks ahead for all.

    Args:
        model: A model of transformers or peft, from `fe.build`.
        inputs: The keys of the tokens, their positions and their labels, each (N, length), as from a `TextDataset`.
            Labels are not shifted: each is its own token, or -100.
        outputs: The keys of the logits, (tokens, vocabulary), and of the targets, (tokens,).
        mode: The modes to run in.
        ds_id: The data sets to run on.
    """

    def __init__(
        self,
        model: Any,
        inputs: Keys = ("input_ids", "position_ids", "labels"),
        outputs: Keys = ("logits", "targets"),
        mode: Keys = "!infer",
        ds_id: Keys = None,
    ) -> None:
        super().__init__(model, inputs, outputs, mode, ds_id)
        if self._keywords or self._field_names or (len(self.inputs), len(self.outputs)) != (3, 2):
            raise GraphError(
                "CausalLM takes the keys of the tokens, positions and labels, and gives those of the logits and "
                f"targets, but got inputs={inputs!r} and outputs={outputs!r}."
            )
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        if head is None or getattr(model.config, "is_encoder_decoder", False):
            raise TypeError(
                "CausalLM needs a model from AutoModelForCausalLM, with or without peft's adapters, but got a "
                f"{type(model).__name__}. Call any other with ModelOp."
            )

    def _prepare(self) -> None:
        super()._prepare()
        if self not in _SEPARATES:
            _SEPARATES[self] = _separates_documents(self._handle)

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[Tensor]:
        handle, (ids, positions, labels) = self._handle, data
        if ids.ndim != 2 or not ids.shape == positions.shape == labels.shape:
            shapes = {key: tuple(value.shape) for key, value in zip(self.inputs, data, strict=True)}
            raise GraphError(f"CausalLM needs three keys of one shape, (N, length), but got {shapes}.")
        if self not in _SEPARATES:
            self._prepare()
        if getattr(self.model, "fe_input_spec", None) is None:
            handle.attach(fe_input_spec=FeInputSpec({"input_ids": ids}, self.model))
        predicts = ids.new_zeros(ids.shape).bool()
        predicts[:, :-1] = (labels[:, 1:] != IGNORED) & (positions[:, 1:] == positions[:, :-1] + 1)
        arguments = {"input_ids": ids, "use_cache": False}  # With a cache or a mask, transformers overlooks packing.
        if (predicts & (positions != positions.new_ones(positions.shape).cumsum(1) - 1)).any():
            if not _SEPARATES[self]:
                raise GraphError(
                    f"Model {handle.name!r} would let packed documents attend to each other, as it does not tell them "
                    "apart by position_ids. Give each document its own row: TextDataset(..., pack=False)."
                )
            arguments["position_ids"] = positions
        return [self._logits(arguments, predicts, state), labels.roll(-1, 1)[predicts].long()]

    def _logits(self, arguments: Mapping[str, Any], predicts: Tensor, state: Mapping[str, Any]) -> Tensor:
        """The last layer is as wide as the vocabulary, so it is given only the places that predict a target."""
        handle, narrowed = self._handle, []

        def narrow(layer: Any, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            narrowed.append(layer)
            return given[0][predicts][None], *given[1:]

        with ExitStack() as stack:
            if not handle.record.tuning.compile:  # Compiled code does not notice a new hook.
                stack.enter_context(self.model.get_output_embeddings().register_forward_pre_hook(narrow))
            output = handle.call((), arguments, state.get("mode") == "train", (), state.get("tape"))[0]
        return output["logits"].squeeze(0) if narrowed else output["logits"][predicts]


def _separates_documents(handle: ModelHandle) -> bool:
    """Change one of two documents, and see whether the logits of the other move. Dropout draws alike in each call."""
    framework, generators = handle.framework, handle.framework.rng_state()
    ids = handle.model.get_input_embeddings().weight.shape[0] // 2 + framework.ones((2, 6), "int64").cumsum(1) - 3
    first_changed, second_changed, positions = ids.clone(), ids.clone(), (ids - ids[0, 0]) % 3
    first_changed[:, :3], second_changed[:, 3:] = ids[:, 3:], ids[:, :3]

    def logits(tokens: Tensor, **arguments: Tensor) -> Tensor:
        try:
            with framework.paused(None):
                return handle.model(input_ids=tokens, use_cache=False, **arguments)["logits"].float()
        finally:
            framework.set_rng_state(generators)

    plain = logits(ids)
    if plain.shape[:2] != ids.shape:
        raise GraphError(
            f"Model {handle.name!r} gives logits for {plain.shape[1]} places of a row of 6 tokens, as under prompt "
            "tuning, so CausalLM cannot pair them with targets. Call it with ModelOp."
        )
    # A mixture of experts rounds a token differently beside other tokens.
    share = 0.05 if "16" in handle.float_type() else 0.002
    noise = share * (logits(first_changed) - plain)[:, 3:].abs().max()
    if (logits(second_changed) - plain)[:, :3].abs().max() > noise:
        raise GraphError(
            f"Model {handle.name!r} is not causal: its logits depend on later tokens, so it would read the answers. "
            "Load a decoder with AutoModelForCausalLM."
        )
    try:
        moved = logits(first_changed, position_ids=positions) - logits(ids, position_ids=positions)
    except (TypeError, ValueError):  # It takes no position_ids.
        return False
    return bool(moved[:, 3:].abs().max() <= noise)
