import math

import numpy as np
import pytest

from fe.cli import main
from fe.search import GridSearch
from fe.search.visualize import plot_cartesian, plot_heatmap, plot_parallel_coordinates, visualize_search


def searched(folder=None, **params):
    def eval_fn(a=1, b=1, c="x"):
        return {"score": a * b, "cost": math.nan if a == 3 else -a, "note": c}

    search = GridSearch(eval_fn, params, "max", "score")
    search.fit(folder)
    return search


def test_cartesian():
    search = searched(a=[100, 1, 2], b=[2])
    score, cost = plot_cartesian(search).axes
    assert [line.get_xydata().tolist() for line in score.lines] == [[[1, 2], [2, 4], [100, 200]], [[100, 200]]]
    assert (score.get_xlabel(), score.get_xscale(), cost.get_title()) == ("a", "log", "cost")
    assert [axes.get_title() for axes in plot_cartesian(search, groups=[["cost", "score"]]).axes] == ["cost, score"]
    assert len(plot_cartesian(search, ignore_keys="cost").axes) == 1


def test_heatmap(tmp_path):
    searched(tmp_path, a=[3, 1, 2], b=[10, 20], c=["u", "v"])
    score, cost = plot_heatmap(tmp_path / "grid_search.json", ignore_keys="c").axes[:2]
    assert score.images[0].get_array().tolist() == [[10, 20, 30], [20, 40, 60]]
    assert cost.images[0].get_array().tolist() == [[-1, -2, None]] * 2
    assert [text.get_text() for text in score.get_xticklabels()] == ["1", "2", "3"]
    assert (score.get_title(), score.patches[0].get_xy()) == ("score (mean)", (1.5, 0.5))


def test_parallel_coordinates_and_text_as_it_is():
    figure = plot_parallel_coordinates(searched(a=[1, 2, 5], c=[r"$\bad{$", len]), title="$a_b$")
    axes = figure.axes[0]
    assert [text.get_text() for text in axes.get_xticklabels()] == ["a", "c", "score", "cost"]
    np.testing.assert_allclose(axes.lines[3].get_ydata(), [0.25, 1, 0.25, 0.75])
    assert np.argmax([line.get_linewidth() for line in axes.lines]) == 4
    assert {r"$\bad{$", "len"} <= {text.get_text() for text in axes.texts}
    figure.draw_without_rendering()  # As mathematics, the name would not parse.


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda search: plot_cartesian(search), "ignore_keys"),
        (lambda search: plot_heatmap(search, ignore_keys="a"), "needs 2 parameters"),
        (lambda search: plot_heatmap(search, ignore_keys="scor"), "Did you mean 'score'"),
        (lambda search: plot_heatmap(search, ignore_keys=["score", "cost"]), "nothing to plot"),
        (lambda search: plot_parallel_coordinates(search, "costs"), "Did you mean 'cost'"),
        (lambda search: visualize_search(search, colour="a"), "groups or color_by"),
    ],
)
def test_mistakes(draw, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw(searched(a=[1, 2], b=[1, 2]))


@pytest.mark.parametrize(
    ("words", "mark"),
    [
        ([], "score (mean)"),
        (["--ignore", "b", "c", "--group", "score", "cost"], "score, cost"),
        (["--draw", "parallel", "--ignore", "c"], "a"),
    ],
)
def test_the_command(tmp_path, words, mark):
    searched(tmp_path, a=[1, 2], b=[1, 2], c=["u", "v"])
    assert main(["plot", str(tmp_path), *(words or ["--ignore", "c"]), "--out", str(tmp_path / "plot.svg")]) == 0
    drawing = (tmp_path / "plot.svg").read_text()
    assert f"<!-- {mark} -->" in drawing
    assert ("(mean)" in drawing) == (not words)


def test_the_command_s_refusals(tmp_path, capsys):
    assert main(["plot", str(tmp_path), "--draw", "heatmap", "--color-by", "a"]) == 2
    assert main(["plot", str(tmp_path), "--out", str(tmp_path / "plot.png")]) == 1
    assert "Name the file of one search" in capsys.readouterr().err
