import gzip
import math
import statistics

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fe
from fe._engine.logs.lines import _field
from fe.cli import main
from fe.summary import Summary, ValWithError, average_summaries
from fe.summary.logs import parse_log_dir, parse_log_file, parse_log_files, plot_logs, visualize_logs

LOG = """\
Some other program's warning
FastEstimator-Start: step: 1; logging_interval: 100; num_device: 0;
FastEstimator-Train: step: 1; ce: 2.25;
FastEstimator-Train: step: 100; ce: 0.5; steps/sec: 80.5;
Eval Progress: 1/3;
FastEstimator-Eval: step: 100; epoch: 1; accuracy: 0.875;
matrix:
[[3,1],
 [0,4]]; note: fine;
FastEstimator-Finish: step: 100; model_lr: 1e-03;
"""


def plain(summary):
    return {
        (mode, key): {step: np.asarray(value).tolist() for step, value in steps.items()}
        for mode, keys in summary.history.items()
        for key, steps in keys.items()
        if steps
    }


EXPECTED = {
    ("train", "ce"): {1: 2.25, 100: 0.5},
    ("train", "steps/sec"): {100: 80.5},
    ("train", "model_lr"): {100: 0.001},
    ("eval", "epoch"): {100: 1},
    ("eval", "accuracy"): {100: 0.875},
    ("eval", "matrix"): {100: [[3, 1], [0, 4]]},
    ("eval", "note"): {100: "fine"},
}


def read(tmp_path, content):
    path = tmp_path / "run.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return parse_log_file(path, ".txt")


def run(name, **keys):
    summary = Summary(name)
    summary.history["train"].update(keys)
    return summary


def panels(figure):
    return {axes.get_title(): axes for axes in figure.axes if axes.get_title()}


def test_the_log_of_a_real_run_gives_its_history(tmp_path, capsys):
    odd = tiny.Hook(mode="eval", on_epoch_end=lambda _, data: data.update(m=np.eye(2), band=ValWithError(1, 2, 3.5)))
    ops = tiny.regression(tiny.mlp("torch"))
    summary = tiny.estimator(ops, tiny.batches(4), epochs=2, with_eval=True, log_steps=2, traces=odd).fit()
    parsed = read(tmp_path, capsys.readouterr().out)
    assert parsed.name == "run"
    assert parsed.history["eval"]["band"][8] == ValWithError(1, 2, 3.5)
    for (mode, key), steps in plain(summary).items():
        assert list(parsed.history[mode][key]) == list(steps)
        np.testing.assert_allclose(list(parsed.history[mode][key].values()), list(steps.values()), rtol=1e-6)


@pytest.mark.parametrize(
    "saved",
    [
        LOG.encode(),
        LOG.replace("\n", "\r\n").encode("utf-8-sig"),
        LOG.replace("\n", "\r\n").encode("utf-16"),
        "".join(f"[2031-01-0{n % 9} rank 0] {line}\n" for n, line in enumerate(LOG.splitlines())).encode(),
        LOG.replace("FastEstimator-Train", "\x1b[32mFastEstimator-Train\x1b[0m").encode(),
        b"\xff\x81 noise\n" + LOG.encode() + b"FastEstimator-Train: step: 200; ce: 0.",
    ],
    ids=["clean", "windows", "powershell", "stamped", "coloured", "crashed"],
)
def test_logs_as_they_get_saved(tmp_path, saved):
    assert plain(read(tmp_path, saved)) == EXPECTED


def test_a_compressed_log(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(LOG.encode()))
    summary = parse_log_file(tmp_path / "a.txt.gz", ".txt.gz")
    assert (summary.name, plain(summary)) == ("a", EXPECTED)


@given(st.one_of(st.floats(), st.integers(-(10**12), 10**12), st.booleans()))
def test_a_printed_number_is_read_back(tmp_path_factory, value):
    summary = read(tmp_path_factory.mktemp("log"), f"FastEstimator-Train: step: 1;{_field('k', value)}")
    assert repr(summary.history["train"]["k"][1]) == repr(value)


def test_a_resumed_run_is_one_and_a_restarted_run_is_two(tmp_path):
    def lines(*pairs):
        return "".join(f"FastEstimator-Train: step: {step}; ce: {ce};\n" for step, ce in pairs)

    resumed = read(tmp_path, lines((1, 9), (10, 8), (20, 7), (10, 6)))
    assert resumed.history["train"]["ce"] == {1: 9, 10: 6}
    with pytest.warns(UserWarning, match="holds 2 runs"):
        assert read(tmp_path, lines((1, 9), (10, 8), (1, 5))).history["train"]["ce"] == {1: 5}
    both = parse_log_files(tmp_path / "run.txt", save=True)
    assert [summary.name for summary in both] == ["run (run 1)", "run (run 2)"]
    assert (tmp_path / "logs.png").exists()


def test_a_file_with_no_log_line_is_refused(tmp_path):
    with pytest.raises(fe.DataError, match="holds no line such as"):
        read(tmp_path, "loss 0.5\n")


def test_average_summaries():
    values = [1.0, 2.0, 6.0]
    runs = [run(None, ce={1: value}, epoch={1: 1}, m={1: np.full(2, value)}, word={1: str(value)}) for value in values]
    runs[0].history["train"]["ce"][2] = 7.0
    history = average_summaries("mean", runs).history["train"]
    spread = statistics.stdev(values)
    assert history["ce"] == {1: pytest.approx((3 - spread, 3, 3 + spread)), 2: 7.0}
    assert history["epoch"] == {1: 1}
    assert history["m"][1].tolist() == [3, 3]
    assert "word" not in history


def test_a_folder_with_groups_and_a_stray_file(tmp_path):
    for name, ce in [("a_seed1", 1), ("a_seed2", 3), ("deep/b_seed1", 5)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.txt").write_text(f"FastEstimator-Train: step: 1; ce: {ce};\n")
    (tmp_path / "notes.txt").write_text("to do")
    with pytest.warns(UserWarning, match="notes.txt"):
        found = parse_log_dir(tmp_path, recursive_search=True, save_path=tmp_path / "p.svg", group_by=r"(.*)_seed\d")
    assert [summary.name for summary in found] == ["a (n=2)", "deep/b (n=1)"]
    assert found[0].history["train"]["ce"][1].y == 2
    assert "<svg" in (tmp_path / "p.svg").read_text()


def test_what_is_drawn():
    runs = [run("_a $x_y$", ce={1: 3, 2: math.nan, 3: 1}, epoch={3: 1}), run("b", ce={1: 4}, stepTime={1: 0.5})]
    figure = plot_logs(runs, pretty_names=True)
    drawn = panels(figure)
    assert list(drawn) == ["Ce", "Step Time"]
    curve, cross, other = drawn["Ce"].lines
    np.testing.assert_array_equal(curve.get_xydata(), [[1, 3], [2, math.nan], [3, 1]])
    assert (list(cross.get_xdata()), other.get_xydata().tolist()) == ([2], [[1, 4]])
    name = figure.legends[0].get_texts()[0]
    assert (name.get_text(), name.get_parse_math()) == ("_a $x_y$", False)
    assert list(panels(plot_logs(runs, ignore_metrics="ce"))) == ["stepTime"]
    assert list(panels(plot_logs(runs, include_metrics="epoch"))) == ["epoch"]


def test_smoothing_is_a_gaussian_mean():
    values = np.array([0.0, 4, 1, 9, 2])
    _, smooth = plot_logs(run("a", ce=dict(enumerate(values))), smooth_factor=1.5).axes[0].lines
    weights = np.exp(-(np.subtract.outer(range(5), range(5)) ** 2) / (2 * 1.5**2))
    np.testing.assert_allclose(smooth.get_ydata(), weights @ values / weights.sum(1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"experiments": []}, "is empty"),
        ({"experiments": "run.txt"}, "parse_log_file"),
        ({"include_metrics": "cee"}, "Did you mean 'ce'"),
        ({"ignore_metrics": "ce"}, "nothing to plot"),
        ({"smooth_factor": -1}, "smooth_factor"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        visualize_logs(**{"experiments": run("a", ce={1: 1}), **arguments})


def test_the_command(tmp_path, capsys):
    (tmp_path / "run.txt").write_text(LOG)
    assert main(["logs", str(tmp_path), "--include", "ce", "matrix", "--out", str(tmp_path / "plot.png")]) == 0
    assert np.asarray(Image.open(tmp_path / "plot.png")).std() > 0
    for words, message in [([tmp_path], "no screen"), ([tmp_path / "absent.txt"], "absent.txt")]:
        assert main(["logs", *map(str, words)]) == 1
        assert message in capsys.readouterr().err
