"""Fine-tuning a causal language model: its data, its step, its traces and its files."""

import json
import math

import language
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from language import END, ROWS, START, gpt2, ids, with_lora

import fe
from fe.backend import load_model
from fe.dataset import TextDataset
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import CausalLM, ModelOp
from fe.trace import Trace
from fe.trace.io import BestModelSaver, Generate, ModelSaver, RestoreWizard, Traceability
from fe.trace.metric import BleuScore, Perplexity

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
TOKENIZER = language.tokenizer()


def documents(data):
    """The tokens and labels of each document, however they are packed."""
    found = []
    for row in (data[at] for at in range(len(data))):
        starts = np.flatnonzero(row["position_ids"] == 0)[1:]
        pairs = zip(np.split(row["input_ids"], starts), np.split(row["labels"], starts), strict=True)
        found += [(tokens.tolist(), labels.tolist()) for tokens, labels in pairs if len(tokens) > 1]
    return found


def loss_one_by_one(model, rows=ROWS):
    """The mean over tokens of transformers' own loss, with each document in a call of its own."""
    total = count = 0
    for prompt, text in zip(rows["prompt"], rows["text"], strict=True):
        tokens, labels = [*ids(prompt + text), END], [*[-100] * len(prompt), *ids(text), END]
        loss = model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss
        total, count = total + loss * (len(text) + 1), count + len(text) + 1
    return total / count


def same(model, other):
    return all(map(torch.equal, model.state_dict().values(), other.state_dict().values()))


def last(summary, key):
    return [*summary.history["eval"][key].values()][-1]


# Data


def test_json_lines_become_tokens_whose_prompt_is_not_scored(tmp_path):
    lines = [{"q": "ab", "a": "c", "id": 7}, {"q": "<s>d", "a": "</s>", "id": 8}]
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    data = TextDataset(path, language.tokenizer(starts=True), 8, prompt="q", text="a")
    assert documents(data) == [
        ([START, *ids("abc"), END], [-100, -100, -100, *ids("c"), END]),
        ([START, *ids("d"), END], [-100, -100, END]),
    ]
    assert (data[1]["id"], data[1]["q"]) == (8, "<s>d")
    assert documents(TextDataset(path, TOKENIZER, 8, text="q"))[0] == ([*ids("ab"), END], [-100, *ids("b"), END])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text("ab", min_size=1), st.text("cde")), min_size=1, max_size=12), st.integers(2, 12))
def test_splitting_and_packing_score_each_token_once(pairs, length):
    rows = dict(zip(("prompt", "text"), map(list, zip(*pairs, strict=True)), strict=True))
    padded, packed = (
        TextDataset(rows, TOKENIZER, length, prompt="prompt", pack=pack, overflow="split") for pack in (False, True)
    )
    scored = [label for _, labels in documents(padded) for label in labels if label != -100]
    assert scored == [token for text in rows["text"] for token in (*ids(text), END)]
    assert sorted(documents(packed)) == sorted(documents(padded))
    assert packed["input_ids"].shape[1] == length
    assert len(packed) <= 2 * sum(len(tokens) for tokens, _ in documents(padded)) / length + 1


def test_a_document_is_never_lost_or_cut_unsaid(tmp_path):
    (path := tmp_path / "data.jsonl").write_text('{"p": "a", "text": "bcdef"}\n{"p": "abcd", "text": "e", "n": "x"}\n')
    with pytest.raises(fe.DataError, match=r"data.jsonl.* has 7 tokens, but max_length is 4"):
        TextDataset(path, TOKENIZER, 4, prompt="p")
    with pytest.warns(UserWarning, match="cut 2 of 2"), pytest.warns(UserWarning, match="left out 1 .*row 2"):
        cut = TextDataset(path, TOKENIZER, 4, prompt="p", overflow="truncate")
    assert documents(cut) == [(ids("abcd"), [-100, *ids("bcd")])]
    with pytest.raises(fe.DataError, match="row 1 has nothing under 'n'"):
        TextDataset(path, TOKENIZER, 9, prompt="n")
    with pytest.raises(fe.DataError, match="no key 'txt'.*Did you mean 'text'"):
        TextDataset(path, TOKENIZER, 9, text="txt")


# The step


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("pack", [False, True])
def test_loss_gradient_and_perplexity_are_those_of_each_document_alone(pack, attention):
    def model_fn():
        return gpt2(attn_implementation=attention)

    plain = model_fn()
    expected = loss_one_by_one(plain)
    estimator, _ = language.estimator(model_fn, lambda _: [Perplexity("ce")], pack, batch_size=5)
    assert last(estimator.evaluate(verbose=0), "perplexity") == pytest.approx(math.exp(expected.item()), rel=1e-5)

    model = fe.build(model_fn, lambda parameters: torch.optim.SGD(parameters, 1.0))
    update = fe.op.tensorop.model.UpdateOp(model, "ce")
    network = fe.Network([CausalLM(model), CrossEntropy(("logits", "targets"), "ce", from_logits=True), update])
    batch = language.estimator(pack=pack, batch_size=12)[0].pipeline.get_results()
    network.transform(batch, "train")
    gradients = torch.autograd.grad(expected, plain.parameters())
    for new, old, gradient in zip(model.parameters(), plain.parameters(), gradients, strict=True):
        torch.testing.assert_close(old - new, gradient, atol=1e-5, rtol=1e-4)


def test_a_model_that_would_mix_documents_takes_only_padded_batches():
    def bloom():
        return transformers.BloomForCausalLM(
            transformers.BloomConfig(vocab_size=103, hidden_size=16, n_layer=1, n_head=2)
        )

    with pytest.raises(fe.GraphError, match="would let packed documents attend"):
        language.estimator(bloom)[0].check()
    estimator, model = language.estimator(bloom, pack=False)
    assert last(estimator.evaluate(verbose=0), "ce") == pytest.approx(loss_one_by_one(model).item(), rel=1e-5)


def test_a_model_that_looks_ahead_is_refused():
    config = transformers.BertConfig(
        vocab_size=103, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    with pytest.raises(fe.GraphError, match="is not causal"):
        language.estimator(lambda: transformers.BertForMaskedLM(config), pack=False)[0].check()


def test_a_model_op_refuses_packed_documents_that_its_model_would_mix():
    estimator, model = language.estimator()
    op = ModelOp(model, inputs={key: key for key in ("input_ids", "position_ids")}, outputs="logits")
    with pytest.raises(fe.GraphError, match="Use CausalLM"):
        fe.Estimator(estimator.pipeline, fe.Network([op]), 1).check()


def test_all_dropout_of_a_pretrained_base_runs_in_training_until_it_is_put_into_eval_mode():
    seen = []

    class Modes(Trace):
        def on_batch_end(self, data):
            seen.append({name for name, module in model.named_modules() if not module.training})

    estimator, model = language.estimator(lambda: with_lora(gpt2().eval()), lambda _: [Modes(mode="train")], steps=1)
    estimator.fit(verbose=0)
    model.base_model.model.transformer.h[0].mlp.eval()
    estimator.fit(verbose=0)
    assert not seen[0]
    assert {name.split(".")[5] for name in seen[1]} == {"mlp"}


# Traces


def test_perplexity_is_per_data_set_and_refuses_a_weighted_loss():
    estimator, model = language.estimator(traces=lambda _: [Perplexity("ce")])
    halves = {name: {key: ROWS[key][part] for key in ROWS} for name, part in (("a", slice(3)), ("b", slice(3, 12)))}
    data = {name: TextDataset(rows, TOKENIZER, 24, prompt="prompt", pack=True) for name, rows in halves.items()}
    estimator.pipeline = fe.Pipeline(eval_data=data, batch_size=2)
    history = estimator.evaluate(verbose=0)
    for key, rows in (("perplexity|a", halves["a"]), ("perplexity|b", halves["b"]), ("perplexity", ROWS)):
        assert last(history, key) == pytest.approx(math.exp(loss_one_by_one(model, rows).item()), rel=1e-5)
    estimator.network.ops[1] = CrossEntropy(("logits", "targets"), "ce", from_logits=True, class_weights={END: 2})
    with pytest.raises(fe.GraphError, match="CrossEntropy without weights"):
        estimator.evaluate(verbose=0)


def greedy(model, prompt, most):
    tokens = ids(prompt)
    while len(tokens) < len(prompt) + most and tokens[-1] != END:
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return "".join(language.LETTERS[token] for token in tokens[len(prompt) :] if token not in (START, END))


def test_generation_continues_prompts_of_unequal_length_as_each_alone():
    seen = []

    class Seen(Trace):
        def on_batch_end(self, data):
            seen.extend(data["answer"])

    def traces(model):
        return [
            Generate(model, TOKENIZER, ["ox:", "badger:"], max_new_tokens=5),
            Generate(model, TOKENIZER, prompt_key="prompt", output_name="answer", max_new_tokens=5),
            BleuScore("text", "answer", n_gram=1),
            Seen(inputs="answer", mode="eval"),
        ]

    options = {"pack": False, "batch_size": 12, "steps": 60, "eval_every": None, "train_steps_per_epoch": 60}
    estimator, model = language.estimator(lambda: gpt2(dropout=0.01), traces, **options)
    history = estimator.fit(verbose=0)
    assert seen == [greedy(model, prompt, 5) for prompt in ROWS["prompt"]]
    assert last(history, "generated") == [seen[2], seen[4]]
    assert last(history, "bleu_score") == pytest.approx(np.mean(np.array(seen) == ROWS["text"]))
    assert "XO" in seen


def test_sampling_changes_no_draw_of_the_training():
    def run(traces):
        fe.enable_deterministic(0)
        estimator, model = language.estimator(lambda: gpt2(dropout=0.3), traces, steps=None, eval_every=None, epochs=2)
        return estimator.fit(verbose=0), model

    history, model = run(lambda model: [Generate(model, TOKENIZER, ["a", "a"], do_sample=True, max_new_tokens=4)])
    assert same(model, run(lambda _: [])[1])
    assert len(set(last(history, "generated"))) == 2


# Files


class Crash(Trace):
    def on_batch_end(self, data):
        if self.system.global_step == 3:
            raise KeyError("crash")


def lora_run(folder, base_seed=0, seed=0, crash=False, **wizard):
    if seed is not None:
        fe.enable_deterministic(seed)

    def traces(model):
        adapter = base_seed is not None  # An adapter is refused on a base that the script does not build again.
        saver = BestModelSaver(model, folder, save_base=False, save_pretrained=adapter, load_best_final=True)
        return [saver, RestoreWizard(folder / "checkpoints", **wizard), *[Crash()] * crash]

    estimator, model = language.estimator(lambda: with_lora(gpt2(0.1, base_seed, n_embd=64)), traces)
    if crash:
        with pytest.raises(KeyError, match="crash"):
            estimator.fit(verbose=0)
    return estimator, model


def test_checkpoints_lack_the_base_and_resume_bit_for_bit(tmp_path):
    estimator, unbroken = lora_run(tmp_path / "a")
    history = estimator.fit(verbose=0).history
    lora_run(tmp_path / "b", crash=True)
    estimator, resumed = lora_run(tmp_path / "b")
    assert estimator.fit(verbose=0).history["train"]["ce"] == history["train"]["ce"]
    assert same(resumed, unbroken)
    base = 4 * sum(weight.numel() for weight in unbroken.parameters())
    assert max(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < base / 8
    estimator, tested = lora_run(tmp_path / "b")
    estimator.test(verbose=0)
    assert same(tested, unbroken)


def test_a_changed_base_is_refused_until_it_is_accepted(tmp_path):
    lora_run(tmp_path, crash=True)
    for action in ("fit", "test"):
        with pytest.raises(fe.CheckpointError, match=r"model 1: \d+ frozen weights \(base_model"):
            getattr(lora_run(tmp_path, base_seed=1)[0], action)(verbose=0)
    estimator, model = lora_run(tmp_path, base_seed=1, accept_changes=True)
    estimator.traces.pop(0)
    estimator.fit(verbose=0)
    assert torch.equal(model.get_input_embeddings().weight, gpt2(seed=1, n_embd=64).get_input_embeddings().weight)


def test_another_alpha_is_refused_until_it_is_accepted_and_then_holds(tmp_path):
    def run(alpha, steps, **wizard):
        fe.enable_deterministic(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=alpha, fan_in_fan_out=True)
        estimator, model = language.estimator(
            lambda: peft.get_peft_model(gpt2(), config), lambda _: [RestoreWizard(tmp_path, **wizard)], steps=steps
        )
        estimator.fit(verbose=0)
        return model.transformer.h[0].attn.c_attn.scaling["default"]

    run(8, 2)
    with pytest.raises(fe.CheckpointError, match="lora_alpha"):
        run(64, 4)
    assert run(64, 4, accept_changes=True) == 64 / 2


def test_without_a_seed_the_base_is_stored_once(tmp_path):
    _, first = lora_run(tmp_path, base_seed=None, seed=None, crash=True)
    (file,) = (tmp_path / "checkpoints").glob("fe-base-*")
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2] + bytes(64) + content[len(content) // 2 + 64 :])
    with pytest.raises(fe.CheckpointError, match="missing or damaged"):
        lora_run(tmp_path, base_seed=None, seed=None)[0].fit(verbose=0)
    file.write_bytes(content)
    estimator, model = lora_run(tmp_path, base_seed=None, seed=None)
    with pytest.warns(UserWarning, match="The saved ones are used"):
        estimator.fit(verbose=0)
    assert torch.equal(model.get_input_embeddings().weight, first.get_input_embeddings().weight)
    large = [path for path in (tmp_path / "checkpoints").rglob("*") if path.stat().st_size > len(content) / 4]
    assert large == [file]


def test_a_frozen_weight_that_has_changed_since_the_build_is_saved(tmp_path):
    def run(change):
        fe.enable_deterministic(0)
        estimator, model = language.estimator(
            lambda: with_lora(gpt2()),
            lambda model: [ModelSaver(model, tmp_path, save_base=False), RestoreWizard(tmp_path / "checkpoints")],
        )
        model.get_input_embeddings().weight.data[5, 5] += change
        estimator.fit(verbose=0)
        return model

    model = run(1.0)
    assert same(run(0.0), model)
    loaded = fe.build(lambda: with_lora(gpt2()), None, tmp_path / "lm_epoch_2.pt")
    assert same(loaded, model)
    other = fe.build(lambda: with_lora(gpt2()), None)
    other.base_model.model.transformer.wpe.weight.data[5, 5] += 1e-6
    with pytest.raises(ValueError, match=r"another base .* 1 frozen weight \(base_model.model.transformer.wpe"):
        load_model(other, tmp_path / "lm_epoch_2.pt")


@pytest.mark.parametrize("lora", [False, True])
def test_from_pretrained_loads_the_best_model_and_not_the_last(lora, tmp_path):
    class Score(Trace):
        def on_epoch_end(self, data):
            data["score"] = [2, 3, 1][self.system.epoch_idx - 1]

    def model_fn():
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        return with_lora(base) if lora else base

    def traces(model):
        saver = BestModelSaver(model, tmp_path / "out", "score", "max", save_base=not lora, save_pretrained=True)
        return [Score(outputs="score", mode="eval"), saver]

    gpt2().save_pretrained(tmp_path / "base")
    kind = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    best = language.estimator(model_fn, traces, steps=6)[0].fit(verbose=0).history["eval"]["ce"][4]
    assert loss_one_by_one(kind.from_pretrained(tmp_path / "out")).item() == pytest.approx(best, rel=1e-5)
    assert len({path.stat().st_mode for path in (tmp_path / "out").glob("[!.]*")}) == 1
    language.estimator(model_fn, traces, steps=2)[0].fit(verbose=0)
    assert loss_one_by_one(kind.from_pretrained(tmp_path / "out/previous/1")).item() == pytest.approx(best, rel=1e-5)


def test_an_adapter_is_not_written_without_a_layer_that_was_thawed(tmp_path):
    def build(**options):
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True, **options)
        return fe.build(lambda: peft.get_peft_model(gpt2(), config), None)

    for options in ({"bias": "all"}, {"modules_to_save": ["ln_f"]}, {"use_dora": True}):  # peft writes these.
        BestModelSaver(build(**options), tmp_path, save_pretrained=True)
    model = build()
    weight = model.transformer.ln_f.weight.requires_grad_(True)
    with pytest.raises(ValueError, match="ln_f.weight. Name those layers"):
        BestModelSaver(model, tmp_path, save_pretrained=True)

    class Nudge(Trace):
        def on_batch_end(self, data):
            weight.add_(1)

    estimator, model = language.estimator(
        lambda: with_lora(gpt2()),
        lambda one: [Nudge(mode="train"), BestModelSaver(one, tmp_path, save_pretrained=True)],
    )
    weight = model.transformer.ln_f.weight
    with pytest.raises(ValueError, match="no longer has what model_fn built in .*ln_f.weight"):
        estimator.fit(verbose=0)
    assert not list(tmp_path.glob("adapter*"))


@pytest.mark.filterwarnings("ignore:.*not compiled as one graph")
def test_compile_trains_as_the_plain_step_does():
    def losses(**options):
        model, data = fe.build(gpt2, "sgd"), TextDataset(ROWS, TOKENIZER, 24, prompt="prompt", pack=True)
        update = fe.op.tensorop.model.UpdateOp(model, "ce")
        ops = [CausalLM(model), CrossEntropy(("logits", "targets"), "ce", from_logits=True), update]
        pipeline = fe.Pipeline(data, batch_size=len(data), num_process=0)
        estimator = fe.Estimator(pipeline, fe.Network(ops, **options), 3, log_steps=1)
        return [*estimator.fit(verbose=0).history["train"]["ce"].values()]

    assert losses(compile=True) == pytest.approx(losses(), rel=1e-5)


def test_savers_refuse_what_a_plain_model_cannot_do(tmp_path):
    model = fe.build(lambda: torch.nn.Linear(1, 1), None)
    with pytest.raises(ValueError, match="peft's adapters"):
        ModelSaver(model, tmp_path, save_base=False)
    with pytest.raises(TypeError, match="transformers or peft"):
        BestModelSaver(model, tmp_path, save_pretrained=True)


@pytest.mark.filterwarnings("ignore:Data leakage")
def test_a_report_describes_the_run(tmp_path):
    def traces(model):
        saver = BestModelSaver(model, tmp_path, "perplexity", save_base=False, save_pretrained=True)
        return [Perplexity("ce"), Generate(model, TOKENIZER, "ox:", max_new_tokens=2), saver, Traceability(tmp_path)]

    language.estimator(lambda: with_lora(gpt2()), traces, steps=2)[0].fit("run", verbose=0)
    record = json.loads(next(tmp_path.rglob("record.json")).read_text())
    assert not record["problems"]
    assert not record["models"][0]["error"]
    assert len(record["saved"]) == 3
