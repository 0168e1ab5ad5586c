"""Fine-tune a small Hugging Face text model to tell what a short text is about. It needs the `text` extra, and torch.

    python text_classification.py --csv reviews.csv

The CSV file has the columns `text` and `label`. Without one, the texts are the quotations of Debian's package
`fortunes` and each one's label is derived from the name of the file that the collection's editors put it in.
"""

import sys
from pathlib import Path

import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fe
from fe.dataset import CSVDataset, NumpyDataset
from fe.op.numpyop import Batch, LambdaOp
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import cosine_decay
from fe.trace.adapt import LRScheduler
from fe.trace.io import BestModelSaver
from fe.trace.metric import Accuracy

FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = ["computers", "education", "food", "law", "love", "sports"]


def load_fortunes(per_topic: int = 150) -> NumpyDataset:
    """Distinct quotations, evenly spaced in each topic's file, without the lines that name their authors."""
    labels = {}
    for topic in TOPICS:
        if not (FORTUNES / topic).exists():
            raise fe.DataError(f"{FORTUNES / topic} does not exist. Run `apt install fortunes`, or pass --csv.")
        entries = (FORTUNES / topic).read_text("utf-8").removesuffix("%\n").split("\n%\n")
        for number in range(per_topic):
            quotation = entries[number * len(entries) // per_topic].split("\t-- ")[0]
            labels.setdefault(" ".join(quotation.split()), topic)
    return NumpyDataset({"text": list(labels), "label": list(labels.values())})


def get_estimator(
    pretrained: str = "sentence-transformers/all-MiniLM-L6-v2",
    csv: str | None = None,
    epochs: int = 2,
    batch_size: int = 16,
    lr: float = 2e-4,
    max_tokens: int = 32,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    save_dir: str = "runs/text_classification",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    train_data = CSVDataset(csv, dtype={"text": str}, fill_na="") if csv else load_fortunes()
    classes = train_data.number_classes("label")
    train_data["quoted"] = [f"'{text}'" for text in train_data["text"]]  # Equal texts stay together, empty ones too.
    eval_data = train_data.split(0.25, stratify="label", group="quoted", seed=seed)
    baseline = make_pipeline(TfidfVectorizer(), LinearSVC()).fit(train_data["text"], train_data["label"])
    print(f"Baseline, TF-IDF and a linear SVM: accuracy {baseline.score(eval_data['text'], eval_data['label']):.4f}")

    tokenizer = AutoTokenizer.from_pretrained(pretrained)

    def tokenize(texts):
        tokens = tokenizer(texts.tolist(), padding=True, truncation=True, max_length=max_tokens, return_tensors="np")
        return tokens["input_ids"], tokens["attention_mask"]

    # After Batch, an op gets whole batches, so each is padded only to its own longest text.
    ops = [Batch(batch_size), LambdaOp(tokenize, inputs="text", outputs=("ids", "mask"))]
    pipeline = fe.Pipeline(train_data, eval_data, ops=ops)

    model = fe.build(
        lambda: AutoModelForSequenceClassification.from_pretrained(pretrained, num_labels=len(classes)),
        lambda weights: torch.optim.AdamW(weights, lr),
        model_name="classifier",
    )
    network = fe.Network(
        [
            ModelOp(model, inputs={"input_ids": "ids", "attention_mask": "mask"}, outputs="logits"),
            CrossEntropy(inputs=("logits", "label"), outputs="ce", from_logits=True),
            UpdateOp(model, loss_name="ce", clip_norm=1.0),
        ]
    )

    steps = epochs * -(-len(train_data) // batch_size)
    traces = [
        Accuracy(true_key="label", pred_key="logits"),
        LRScheduler(model, lambda step: cosine_decay(step, cycle_length=steps, init_lr=lr, start=10, warmup=True)),
        BestModelSaver(model, save_dir, metric="accuracy"),
    ]
    return fe.Estimator(
        pipeline,
        network,
        epochs,
        traces=traces,
        max_train_steps_per_epoch=max_train_steps_per_epoch,
        max_eval_steps_per_epoch=max_eval_steps_per_epoch,
    )


if __name__ == "__main__":
    sys.exit(fe.cli.main(["train", __file__, *sys.argv[1:]]))
