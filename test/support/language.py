"""A GPT-2 of a few thousand random weights, and a tokenizer whose tokens are letters."""

import string

import fe
from fe.dataset import TextDataset
from fe.op.numpyop import Batch
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import CausalLM, UpdateOp

LETTERS = ["<pad>", "<s>", "</s>", *string.printable]
START, END = 1, 2
WORDS = ["cat", "horse", "ox", "wren", "badger", "eel", "marten", "owl", "newt", "stoat", "hare", "pike"]
ROWS = {"prompt": [f"{word}:" for word in WORDS], "text": [word[::-1].upper() for word in WORDS]}


def ids(text):
    return [LETTERS.index(letter) for letter in text]


def tokenizer(starts=False):
    import tokenizers
    import transformers

    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(LETTERS)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    if starts:
        inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


def gpt2(dropout=0.0, seed=0, **settings):
    """With a `seed`, its weights are the same each time, as pretrained ones are."""
    import torch
    import transformers

    sizes = {"vocab_size": len(LETTERS), "n_positions": 160, "n_embd": 16, "n_layer": 1, "n_head": 2}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    settings = {"bos_token_id": START, "eos_token_id": END, "initializer_range": 0.2, **sizes, **rates, **settings}
    with torch.random.fork_rng(enabled=seed is not None):
        torch.manual_seed(seed) if seed is not None else torch.seed()
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings))


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))


def estimator(model_fn=gpt2, traces=lambda model: [], pack=True, batch_size=2, **options):
    import torch

    model = fe.build(model_fn, lambda parameters: torch.optim.Adam(parameters, 0.02), model_name="lm")
    data = TextDataset(ROWS, tokenizer(), 24, prompt="prompt", pack=pack)
    pipeline = fe.Pipeline(data, data, data, ops=Batch(batch_size, pad_value=0), num_process=0)
    ops = [CausalLM(model), CrossEntropy(("logits", "targets"), "ce", from_logits=True), UpdateOp(model, "ce")]
    options = {"steps": 4, "eval_every": 2, "log_steps": 1, **options}
    return fe.Estimator(pipeline, fe.Network(ops), traces=traces(model), **options), model
