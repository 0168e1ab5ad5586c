"""Text from a language model, during evaluation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, check_count
from fe._core.keys import Keys, to_list
from fe._core.seeds import derive
from fe._core.tokens import end_token, tokens_of
from fe.backend._dispatch import handle_of, to_number
from fe.trace.trace import Trace, say

_AT_ONCE = 16
"""The most fixed prompts in one call."""


class Generate(Trace):
    """Has a Hugging Face causal language model continue prompts, which it reads as `TextDataset` gives them.

    It changes no draw of the training, and a resumed run generates the same text.

    Args:
        model: A model from `fe.build`.
        tokenizer: Its tokenizer.
        prompts: Texts to continue after each evaluation. The results are printed, and kept in the history.
        prompt_key: Or else the key of each sample's prompt. The results go to later traces, such as BleuScore.
        output_name: The key of the results, which lack the prompt and the end token.
        max_new_tokens: The most tokens to add.
        mode: The modes to run in: "eval", "test" or both.
        ds_id: The data sets to run on. None means all.
        **options: For the model's `generate`, such as `num_beams`. Decoding is greedy unless `do_sample=True`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompts: str | Sequence[str] | None = None,
        *,
        prompt_key: str | None = None,
        output_name: str = "generated",
        max_new_tokens: int = 32,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        **options: Any,
    ) -> None:
        super().__init__(prompt_key, output_name, mode, ds_id)
        self.model, self.tokenizer, self.prompts = model, tokenizer, to_list(prompts)
        self._end = end_token(tokenizer)
        if not hasattr(model, "generate") or getattr(model.config, "is_encoder_decoder", False):
            raise TypeError(f"Generate needs a model from AutoModelForCausalLM, but got a {type(model).__name__}.")
        if bool(self.prompts) == bool(prompt_key):
            raise ValueError("Generate takes either prompts, a list of texts, or prompt_key, a key of the data.")
        if not self.mode or "train" in self.mode:
            raise ValueError(f"Generate runs in 'eval' and 'test' mode, where dropout is off, but mode is {mode!r}.")
        if options.get("num_return_sequences", 1) != 1 or options.get("return_dict_in_generate"):
            raise ValueError("Generate gives one text for each prompt. For several, repeat the prompt.")
        self._options = {"do_sample": False, "max_new_tokens": check_count("max_new_tokens", max_new_tokens), **options}
        self._encode(self.prompts)

    def on_batch_end(self, data: Data) -> None:
        if self.inputs:
            texts = self._continue(list(to_number(data[self.inputs[0]])), self.system.ds_id, self.system.batch_idx)
            data.write_without_log(self.outputs[0], np.array(texts))
            data.write_per_instance_log(self.outputs[0], np.array(texts))

    def on_epoch_end(self, data: Data) -> None:
        if not self.prompts:
            return
        starts = range(0, len(self.prompts), _AT_ONCE)
        texts = [text for at in starts for text in self._continue(self.prompts[at : at + _AT_ONCE], at)]
        data.write_without_log(self.outputs[0], texts)
        self.system.write_summary(self.outputs[0], texts)
        for prompt, text in zip(self.prompts, texts, strict=True):
            say(self, f"{prompt!r} -> {text!r}")

    def _encode(self, prompts: Sequence[Any]) -> list[list[int]]:
        for prompt in prompts:
            if not isinstance(prompt, str):
                raise DataError(f"Generate takes prompts as text, but got {prompt!r}.")
        rows = tokens_of(self.tokenizer, list(map(str, prompts)), begins=True)
        if not all(rows):
            raise DataError("Generate got an empty prompt, and this tokenizer has no first token to start from.")
        return rows

    def _continue(self, prompts: Sequence[Any], *place: int | str) -> list[str]:
        rows, system, framework = self._encode(prompts), self.system, handle_of(self.model).framework
        width = max(map(len, rows))
        ids = np.array([[self._end] * (width - len(row)) + row for row in rows], np.int64)
        mask = np.array([[0] * (width - len(row)) + [1] * len(row) for row in rows], np.int64)
        # A chat model may have other end tokens too.
        ends = sorted({self._end, *to_list(self.model.generation_config.eos_token_id)})
        options = {"eos_token_id": ends, "pad_token_id": self._end, "use_cache": True, **self._options}
        generators = framework.rng_state()
        try:
            framework.reseed(derive(system.pipeline.runtime.seed, system.mode, system.global_step, *place))
            given = {"input_ids": framework.to_tensor(ids), "attention_mask": framework.to_tensor(mask)}
            made = to_number(self.model.generate(**given, **options))
        finally:
            framework.set_rng_state(generators)
        return self.tokenizer.batch_decode(made[:, width:].tolist(), skip_special_tokens=True)
