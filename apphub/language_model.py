"""Fine-tune a causal language model with LoRA. It needs the `text` extra.

    python language_model.py --jsonl examples.jsonl

Each line of the file has a `prompt` and a `completion`, and only the completion is learnt. Without a file, the
completions are the short quotations of Debian's package `fortunes`, and each prompt names the quotation's topic.
Run it again to go on from its last checkpoint. `AutoPeftModelForCausalLM.from_pretrained(save_dir)` loads the best.
"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fe
from fe.dataset import TextDataset
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import CausalLM, UpdateOp
from fe.trace.adapt import LRScheduler
from fe.trace.io import BestModelSaver, Generate, RestoreWizard
from fe.trace.metric import Perplexity

FORTUNES = Path("/usr/share/games/fortunes")
PROMPTS = {topic: f"A saying about {topic}:" for topic in ("computers", "food", "law", "love", "science", "work")}


def write_fortunes(path: Path) -> Path:
    """Distinct quotations of up to 120 letters, without the lines that name their authors."""
    prompts = {}
    for topic, prompt in PROMPTS.items():
        if not (FORTUNES / topic).exists():
            raise fe.DataError(f"{FORTUNES / topic} does not exist. Run `apt install fortunes`, or pass --jsonl.")
        for entry in (FORTUNES / topic).read_text("utf-8").removesuffix("%\n").split("\n%\n"):
            prompts.setdefault(" " + " ".join(entry.split("\t-- ")[0].split()), prompt)
    lines = [json.dumps({"prompt": prompts[text], "completion": text}) for text in prompts if 1 < len(text) <= 120]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines))
    return path


def get_estimator(
    pretrained: str = "distilbert/distilgpt2",
    jsonl: str | None = None,
    steps: int = 50,
    eval_every: int = 25,
    batch_size: int = 4,
    max_length: int = 96,
    lr: float = 2e-3,
    rank: int = 8,
    max_eval_steps_per_epoch: int | None = None,
    save_dir: str = "runs/language_model",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    path = jsonl or write_fortunes(Path(save_dir, "fortunes.jsonl"))
    train_data = TextDataset(path, tokenizer, max_length, prompt="prompt", text="completion", pack=True)
    eval_data = train_data.split(0.1, seed=seed)
    pipeline = fe.Pipeline(train_data, eval_data, batch_size=batch_size)

    lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank)
    model = fe.build(
        lambda: get_peft_model(AutoModelForCausalLM.from_pretrained(pretrained), lora),
        lambda named_parameters: torch.optim.AdamW([p for name, p in named_parameters if "lora_" in name], lr),
        model_name="lm",
    )
    network = fe.Network(
        [
            CausalLM(model, outputs=("logits", "targets")),
            CrossEntropy(inputs=("logits", "targets"), outputs="ce", from_logits=True),
            UpdateOp(model, loss_name="ce", clip_norm=1.0),
        ]
    )

    traces = [
        Perplexity("ce"),
        Generate(model, tokenizer, [PROMPTS["computers"], PROMPTS["love"]], max_new_tokens=20, do_sample=True),
        LRScheduler(model, lambda step: lr * (1 - (step - 1) / steps)),
        BestModelSaver(model, save_dir, metric="perplexity", save_base=False, save_pretrained=True),
        RestoreWizard(f"{save_dir}/checkpoints"),
    ]
    return fe.Estimator(
        pipeline,
        network,
        steps=steps,
        eval_every=eval_every,
        traces=traces,
        log_steps=10,
        max_eval_steps_per_epoch=max_eval_steps_per_epoch,
    )


if __name__ == "__main__":
    sys.exit(fe.cli.main(["train", __file__, *sys.argv[1:]]))
