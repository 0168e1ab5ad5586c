"""The image examples, each for a few steps on Fashion-MNIST."""

import functools
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import fe
from fe.dataset.data import fashion_mnist
from fe.util import to_number

pytestmark = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs the Debian package dataset-fashion-mnist"
)
APPHUB = Path(__file__).parents[2] / "apphub"


def example(name):
    return SimpleNamespace(**runpy.run_path(str(APPHUB / f"{name}.py")))


@pytest.fixture(scope="module")
def unzipped(tmp_path_factory):
    """A folder with the data set as one uncompressed file, which loads much faster."""
    folder = tmp_path_factory.mktemp("fashion")
    train, test = fashion_mnist.load_data(root_dir=folder)
    np.savez(folder / "fashion_mnist.npz", x_train=train["x"], y_train=train["y"], x_test=test["x"], y_test=test["y"])
    return str(folder)


@pytest.fixture
def short(framework, tmp_path, unzipped):
    def options(steps, eval_steps=4, epochs=1):
        limits = {"max_train_steps_per_epoch": steps, "max_eval_steps_per_epoch": eval_steps}
        return {"backend": framework, "epochs": epochs, "data_dir": unzipped, "save_dir": str(tmp_path), **limits}

    return options


def last(summary, key):
    return [*summary.history["eval"][key].values()][-1]


def one_step(estimator, mode):
    """A batch from the Pipeline, and what the Network makes of it."""
    batch = estimator.pipeline.get_results(mode)
    return batch, {key: to_number(value) for key, value in estimator.network.transform(batch, mode, eager=True).items()}


def is_a_picture(path):
    with Image.open(path) as image:
        return len(np.unique(image.convert("L"))) > 50


def test_resnet9_learns_from_mixed_samples(short):
    estimator = example("resnet9").get_estimator(width=4, batch_size=32, **short(60, eval_steps=8))
    assert last(estimator.fit(), "accuracy") > 0.4
    batch, mixed = one_step(estimator, "train")
    assert set(np.unique(batch["y"])) == {0, 1}
    assert (mixed["y"].max(1) < 0.9).any()
    np.testing.assert_allclose(mixed["y"].sum(1), 1, atol=1e-5)


def test_a_mosaics_mask_holds_the_bright_pixels_of_its_footwear():
    data = fashion_mnist.load_data()[1]
    mosaic = example("unet").mosaics(data)[1]
    for place in range(16):
        item, (top, left) = data[16 + place], 28 * np.array(divmod(place, 4))
        tile = np.s_[top : top + 28, left : left + 28]
        np.testing.assert_array_equal(mosaic["x"][tile], item["x"])
        np.testing.assert_array_equal(mosaic["mask"][tile], (item["x"] >= 26) & (item["y"] in (5, 7, 9)))
    assert mosaic["mask"].any()


def test_unet_learns_on_crops_and_predicts_by_windows(short, framework, tmp_path):
    estimator = example("unet").get_estimator(width=4, **short(60, eval_steps=1))
    summary = estimator.fit()
    assert last(summary, "ce") < summary.history["train"]["ce"][1] / 2
    batch, result = one_step(estimator, "eval")
    assert result["pred"].squeeze().shape == (8, 112, 112)
    window = np.expand_dims(batch["x"].squeeze()[:, :48, :48], 1 if framework == "torch" else -1)
    (model,) = estimator.network.models
    alone = to_number(fe.backend.feed_forward(model, fe.backend.to_tensor(window, framework), training=False))
    # No other window reaches this corner.
    np.testing.assert_allclose(result["pred"].squeeze()[:, :32, :32], alone.squeeze()[:, :32, :32], atol=1e-5)
    assert is_a_picture(tmp_path / "masks_eval_epoch_1_batch_1.png")


def test_coverage_tells_real_pictures_from_noise_and_from_one_kind_of_item():
    train, test = fashion_mnist.load_data()
    images, labels, real = np.asarray(train["x"]) / 255, np.asarray(train["y"]), np.asarray(test["x"])[:1000] / 255
    metric = example("dcgan").Coverage(("x", "fake"), "coverage")

    def score(fake):
        return metric.result(metric.measure({"x": real, "fake": fake[:1000]}))

    assert score(images) == pytest.approx(1 - 0.5**5, abs=0.025)
    assert 0.05 < score(images[labels == 1]) < 0.25
    assert score(np.random.default_rng(0).random(real.shape)) == 0


def test_dcgan_draws_nearer_to_real_pictures(short, tmp_path):
    def distance():
        _, result = one_step(estimator, "eval")
        return cdist(result["fake"].reshape(32, -1), result["x"].reshape(32, -1)).min(0).mean()

    estimator = example("dcgan").get_estimator(width=8, batch_size=32, **short(150))
    before = distance()
    assert last(estimator.fit(), "coverage") > 0.1
    assert distance() < 0.75 * before
    assert is_a_picture(tmp_path / "samples_eval_epoch_1.png")


def test_vae_beats_independent_pixels(short, tmp_path):
    estimator = example("vae").get_estimator(width=64, **short(150))
    summary = estimator.fit()
    assert last(summary, "neg_elbo") < 0.8 * last(summary, "independent_nll")
    _, result = one_step(estimator, "eval")
    mean, log_var = np.split(result["gaussian"], 2, axis=1)
    kl = (-log_var / 2 + (np.exp(log_var) + mean**2) / 2 - 0.5).sum(1)
    nll = -np.log(np.where(result["x"], result["reconstruction"], 1 - result["reconstruction"])).sum((1, 2))
    assert result["neg_elbo"] == pytest.approx((nll + kl).mean(), rel=1e-3)
    assert ((result["z"] - mean) / np.exp(log_var / 2)).std() == pytest.approx(1, abs=0.1)
    assert is_a_picture(tmp_path / "samples_eval_epoch_1_batch_1.png")


def test_adversarial_training_loses_less_to_the_attack(short):
    runs = example("fgsm").fastestimator_run(epsilon=0.15, batch_size=32, **short(100, eval_steps=10))
    clean, attacked = ({n: last(run, f"{kind}_accuracy") for n, run in runs.items()} for kind in ("clean", "attacked"))
    assert min(clean.values()) > 0.5
    assert attacked["plain"] < clean["plain"] - 0.2
    assert attacked["adversarial"] > attacked["plain"] + 0.05


def test_the_contrastive_loss_follows_its_definition(framework):
    z = np.random.default_rng(0).normal(size=(6, 5)).astype("float32")
    similarity = (1 - cdist(z, z, "cosine")) / 0.5
    expected = np.mean([logsumexp(np.delete(row, i)) - row[(i + 3) % 6] for i, row in enumerate(similarity)])
    loss = example("contrastive").ContrastiveLoss(("a", "b"), "loss", batch_size=3)
    assert float(loss.forward(fe.backend.to_tensor([z[:3], z[3:]], framework), {})) == pytest.approx(expected, rel=1e-5)


def test_a_pretrained_encoder_is_held_for_an_epoch_and_then_tuned(short, framework, tmp_path, capsys, monkeypatch):
    def features(name):
        encoder, _, classifier = script.make_models(framework, 4)
        fe.backend.load_model(encoder if name == "encoder" else classifier, next(tmp_path.glob(f"{name}.*")))
        x = np.random.default_rng(0).random((2, 1, 28, 28) if framework == "torch" else (2, 28, 28, 1), "float32")
        return to_number(fe.backend.feed_forward(encoder, fe.backend.to_tensor(x, framework), training=False))

    script = example("contrastive")
    monkeypatch.setattr(fe, "Estimator", functools.partial(fe.Estimator, log_steps=10))
    runs = script.fastestimator_run(width=4, pretrain_epochs=1, **short(20, eval_steps=1, epochs=2))
    first, *_, final = map(float, re.findall(r"nt_xent: ([\d.]+)", capsys.readouterr().out))
    assert final < first - 0.2
    for run in runs.values():
        assert run.history["train"]["ce"][40] < run.history["train"]["ce"][1] - 0.2
    np.testing.assert_allclose(features("fine_tuned_epoch_1"), features("encoder"), atol=1e-5)
    assert np.abs(features("fine_tuned_epoch_2") - features("encoder")).max() > 1e-3
