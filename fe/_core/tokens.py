"""Text as the tokens of a Hugging Face tokenizer, alike for training and for generation."""

from collections.abc import Sequence
from typing import Any

_AT_ONCE = 1024


def end_token(tokenizer: Any) -> int:
    """The token that ends a document."""
    if not (callable(tokenizer) and hasattr(tokenizer, "eos_token_id")):
        raise TypeError(f"tokenizer must be one from AutoTokenizer.from_pretrained, but got {tokenizer!r}.")
    if tokenizer.eos_token_id is None:
        raise ValueError("The tokenizer has no eos_token with which to end a document. Use a causal language model's.")
    return tokenizer.eos_token_id


def tokens_of(tokenizer: Any, texts: Sequence[str], begins: bool) -> list[list[int]]:
    """The tokens of each text. One that `begins` a document starts with the BOS token, once, if the model uses one."""
    found: list[list[int]] = []
    for start in range(0, len(texts), _AT_ONCE):
        found += tokenizer(list(texts[start : start + _AT_ONCE]), add_special_tokens=False, verbose=False)["input_ids"]
    first = [tokenizer.bos_token_id]
    if not (begins and tokenizer("a")["input_ids"][:1] == first):
        return found
    return [tokens if tokens[:1] == first else first + tokens for tokens in found]
