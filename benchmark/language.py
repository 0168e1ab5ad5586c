"""apphub/language_model.py beside Hugging Face's Trainer: the losses, the speed, and a resume.

    python benchmark/language.py

Both train distilgpt2 with LoRA on the same packed batches, with dropout on and seeded alike before each step, and
evaluate and save twice. It exits with 1 if a loss differs by over 1e-4, or if the resume is not exact.
"""

import argparse
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import fe
from fe.trace import Trace
from fe.trace.io import Generate

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "apphub" / "language_model.py"))
KEYS = ("input_ids", "position_ids", "labels")


class Steps:
    """Seeds the dropout of each train step, and times the step."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.seconds, self._began = clock, list[float](), 0.0

    def begin(self) -> None:
        torch.manual_seed(len(self.seconds))
        self._began = self.clock()

    def end(self) -> None:
        self.seconds.append(self.clock() - self._began)


def on_fe(estimator: fe.Estimator, steps: Steps) -> tuple[list[float], list[float], dict[str, list[Any]], float]:
    """The train and eval losses, the rows that the run read, and its time."""
    rows: dict[str, list[Any]] = {"train": [], "eval": []}

    class Watch(Trace):
        def on_batch_begin(self, data: Any) -> None:
            if self.system.mode == "train" or self.system.epoch_idx == 1:
                columns = zip(*(data[key].clone() for key in KEYS), strict=True)
                rows[self.system.mode] += [dict(zip(KEYS, row, strict=True)) for row in columns]
            if self.system.mode == "train":
                steps.begin()

        def on_batch_end(self, data: Any) -> None:
            if self.system.mode == "train":
                steps.end()

    estimator.traces = [*(trace for trace in estimator.traces if not isinstance(trace, Generate)), Watch(KEYS)]
    estimator.system.log_steps, began = 1, steps.clock()
    history = estimator.fit(verbose=0).history
    return [*history["train"]["ce"].values()], [*history["eval"]["ce"].values()], rows, steps.clock() - began


def on_trainer(
    model: Any, rows: dict[str, list[Any]], steps: Steps, folder: str, settings: dict[str, Any]
) -> tuple[list[float], list[float], float]:
    """The train and eval losses, and the time."""

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            steps.begin()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            steps.end()

    class InOrder(torch.utils.data.IterableDataset):
        def __iter__(self) -> Any:
            return iter(rows["train"])

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=settings["steps"],
        per_device_train_batch_size=settings["batch_size"],
        per_device_eval_batch_size=len(rows["eval"]),
        learning_rate=settings["lr"],
        weight_decay=0.01,
        eval_strategy="steps",
        eval_steps=settings["eval_every"],
        save_steps=settings["eval_every"],
        logging_steps=1,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
    )
    model.config.use_cache = False  # Or it would let packed documents attend to each other.
    trainer = transformers.Trainer(model, arguments, train_dataset=InOrder(), eval_dataset=rows["eval"])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Watch())
    began = steps.clock()
    trainer.train()
    seconds = steps.clock() - began
    train, held_out = ([log[key] for log in trainer.state.log_history if key in log] for key in ("loss", "eval_loss"))
    return train, held_out, seconds


def resumes_exactly(make: Callable[[str], fe.Estimator], crash_at: int) -> bool:
    """Whether the script as it is ends with the same weights, losses and text if it dies after a checkpoint."""

    class Crash(Trace):
        def on_batch_end(self, data: Any) -> None:
            if self.system.global_step == crash_at:
                raise InterruptedError

    broken = make("broken")
    broken.traces.append(Crash())
    try:
        broken.fit(verbose=0)
    except InterruptedError:
        del broken
    ends = []
    for name in ("broken", "whole"):
        estimator = make(name)
        history = estimator.fit(verbose=0).history["eval"]
        ends.append((history["ce"], history["generated"], model_of(estimator).state_dict(), estimator.system))
    (*resumed, weights, system), (*whole, others, _) = ends
    return system.engine.resumed and resumed == whole and all(map(torch.equal, weights.values(), others.values()))


def model_of(estimator: fe.Estimator) -> Any:
    return estimator.network.ops[0].model


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=50, help="an even number; by default the script's")
    parser.add_argument("--max-length", type=int, default=96)
    parser.add_argument("--cpu-time", action="store_true", help="on a busy machine: one thread, and CPU seconds")
    options = parser.parse_args(arguments)
    clock = time.process_time if options.cpu_time else time.perf_counter
    if options.cpu_time:
        torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    settings = {"steps": options.steps, "eval_every": options.steps // 2, "batch_size": 4, "lr": 2e-3}
    with tempfile.TemporaryDirectory() as folder:

        def make(name: str, **changes: int) -> fe.Estimator:
            given = {**settings, **changes, "max_eval_steps_per_epoch": 1, "save_dir": f"{folder}/{name}"}
            return EXAMPLE["get_estimator"](options.pretrained, max_length=options.max_length, **given)

        # This comes first, so that neither side pays for the first use of torch's kernels.
        exact = resumes_exactly(lambda name: make(name, steps=4, eval_every=2), crash_at=3)
        own, theirs = Steps(clock), Steps(clock)
        train, held_out, rows, seconds = on_fe(make("fe"), own)
        peer = on_trainer(model_of(make("unused")), rows, theirs, f"{folder}/trainer", settings)
        size = max(sum(f.stat().st_size for f in one.iterdir()) for one in Path(folder).glob("fe/*/fe-checkpoint-*"))
    gaps = [max(abs(a - b) for a, b in zip(*pair, strict=True)) for pair in ((train, peer[0]), (held_out, peer[1]))]
    step, peer_step = statistics.median(own.seconds), statistics.median(theirs.seconds)
    print(f"train loss: from {train[0]:.4f} to {train[-1]:.4f}; most apart by {gaps[0]:.1e}, in eval by {gaps[1]:.1e}")
    print(f"median step: fe {step:.3f} s, Trainer {peer_step:.3f} s; fe is {peer_step / step:.2f} times as fast")
    print(f"whole run: fe {seconds:.1f} s, Trainer {peer[2]:.1f} s; fe is {peer[2] / seconds:.2f} times as fast")
    print(f"resume: {'bit for bit' if exact else 'NOT exact'}; a checkpoint takes {size / 1e6:.1f} MB")
    return int(not exact or max(gaps) > 1e-4)


if __name__ == "__main__":
    sys.exit(main())
