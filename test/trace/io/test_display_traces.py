import numpy as np
import pytest
from PIL import Image
from tiny import Hook

import fe
from fe import util
from fe._display._output import to_array
from fe.dataset import NumpyDataset
from fe.op.tensorop import LambdaOp
from fe.summary import Summary, ValWithError
from fe.summary.logs import plot_logs
from fe.trace.io import BatchDisplay, GridDisplay, ImageSaver, ImageViewer

X = np.random.default_rng(0).random((6, 5, 6), np.float32)
Y = np.arange(6)


def fit(*traces, framework="torch", epochs=1):
    data = NumpyDataset({"x": X, "y": Y})
    pipeline = fe.Pipeline(data, {"a": data}, batch_size=3, shuffle=False)
    network = fe.Network([LambdaOp(lambda x: 1 - x, "x", "inverse")], framework=framework)
    fe.Estimator(pipeline, network, epochs, traces=traces).fit(verbose=0)


def files(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_shows(path, display):
    np.testing.assert_array_equal(Image.open(path).convert("RGB"), to_array(display.prepare()))


@pytest.mark.parametrize(
    ("frequency", "mode", "saved"),
    [
        (None, "eval", ["eval_a_epoch_1_batch_1", "eval_a_epoch_2_batch_1"]),
        ("2e", None, ["eval_a_epoch_2_batch_1", "train_epoch_2_batch_1"]),
        (3, None, ["train_epoch_2_batch_1"]),
        ("2s", "eval", ["eval_a_epoch_1_batch_2", "eval_a_epoch_2_batch_2"]),
    ],
)
def test_frequency(tmp_path, frequency, mode, saved):
    fit(BatchDisplay(text="y", batch_limit=1, frequency=frequency, save_dir=tmp_path, mode=mode), epochs=2)
    assert files(tmp_path) == [f"y_{name}.png" for name in saved]


def test_a_grid_shows_the_batch_and_its_title_stays_in_the_folder(tmp_path, framework):
    columns = [BatchDisplay("x", "y", title="In"), BatchDisplay(masks="inverse", mask_threshold=0.5, batch_limit=1)]
    fit(GridDisplay(columns, 2, save_dir=tmp_path, title="../a|b", mode="train"), framework=framework)
    expected = [util.BatchDisplay(X[:2], Y[:2], title="In"), util.BatchDisplay(masks=X[:1] < 0.5, title="inverse")]
    assert_shows(tmp_path / "..%2Fa%7Cb_train_epoch_1_batch_1.png", util.GridDisplay(expected))


def test_image_saver_takes_displays_arrays_figures_and_summaries(tmp_path):
    display, summary = util.ImageDisplay(X[0]), Summary("_$\\x^$")
    summary.history["eval"]["loss"].update({2: ValWithError(0, 1, 3), 1: 2.0, 3: "text"})

    def write(_, data):
        for key, value in {"display": display, "array": X[1], "figure": display.prepare()}.items():
            data.write_without_log(key, value)

    keys = ["display", "array", "figure", "curves"]
    writer = Hook(None, keys, "eval", on_epoch_end=write, on_end=lambda _, d: d.write_without_log("curves", [summary]))
    fit(ImageSaver([*keys, "inverse"], tmp_path), writer)
    assert len(files(tmp_path)) == 5
    assert_shows(tmp_path / "display_eval_epoch_1.png", display)
    assert_shows(tmp_path / "figure_eval_epoch_1.png", display)
    assert_shows(tmp_path / "array_eval_epoch_1.png", util.ImageDisplay(X[1], title="array"))
    assert_shows(tmp_path / "inverse_eval_a_epoch_1.png", util.BatchDisplay(1 - X[:3], title="inverse"))
    figure = plot_logs(summary)
    np.testing.assert_array_equal(Image.open(tmp_path / "curves.png").convert("RGB"), to_array(plot_logs(summary)))
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 2], [2, 1]]
    assert figure.get_suptitle() == summary.name


def test_image_viewer_without_a_screen_warns_and_goes_on():
    with pytest.warns(UserWarning, match="no screen"):
        fit(ImageViewer("x"))


def test_mistakes_are_explained(tmp_path):
    with pytest.raises(fe.DataError, match="cannot draw 'y'"):
        fit(ImageSaver("y", tmp_path))
    with pytest.raises(ValueError, match="would show nothing"):
        BatchDisplay("x", frequency=0)
    with pytest.raises(TypeError, match="takes a key"):
        BatchDisplay(X)
    with pytest.raises(TypeError, match="fe.trace.io.BatchDisplay"):
        GridDisplay([util.BatchDisplay(X)])
    with pytest.warns(UserWarning, match="Set them on the GridDisplay"):
        GridDisplay([BatchDisplay("x", mode="eval")])
    with pytest.raises(NotADirectoryError):
        ImageSaver("x", __file__)
