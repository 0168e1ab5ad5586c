"""Samples per second of a Pipeline, beside a torch DataLoader with albumentations and 2 workers.

    python benchmark/pipeline.py [--rounds 5] [--small 50000] [--photos 1024] [--large 256]

The runners take turns, an epoch each, in one process. Two epochs of each come first and are not timed.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations as A
import cv2
import numpy as np
import torch
from sklearn.datasets import load_sample_images

import fe
from fe.dataset import LabeledDirDataset, NumpyDataset
from fe.dataset.data import fashion_mnist
from fe.op.numpyop.meta import Sometimes
from fe.op.numpyop.multivariate import HorizontalFlip, PadIfNeeded, RandomCrop, Resize
from fe.op.numpyop.univariate import ChannelTranspose, CoarseDropout, Normalize, Onehot, ReadImage

PEER = "torch DataLoader, 2 workers"
Runner = Callable[[int], Iterable]


class Peer(torch.utils.data.Dataset):
    """What a torch user would write for the same work."""

    def __init__(self, images, labels, transforms, classes):
        self.images, self.labels, self.classes = images, labels, classes
        self.transform = A.Compose(transforms)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if isinstance(image, str):
            image = cv2.cvtColor(cv2.imread(image), cv2.COLOR_BGR2RGB)
        label = np.zeros(self.classes, np.float32)
        label[self.labels[index]] = 1
        return {"x": self.transform(image=image)["image"].transpose(2, 0, 1), "y": label}


def one_thread(worker: int) -> None:
    cv2.setNumThreads(0)


def peer_runner(peer: Peer, batch_size: int) -> Runner:
    loader = torch.utils.data.DataLoader(
        peer, batch_size, shuffle=True, num_workers=2, persistent_workers=True, worker_init_fn=one_thread
    )
    return lambda epoch: loader


def fe_runner(pipeline: fe.Pipeline) -> Runner:
    def epoch_of(epoch):
        with pipeline("train", epoch) as batches:
            yield from batches

    return epoch_of


def runners(data, ops, peer: Peer, batch_size: int) -> dict[str, Runner]:
    found = {PEER: peer_runner(peer, batch_size)}
    for count in (None, 0, 2):
        pipeline = fe.Pipeline(data, batch_size=batch_size, ops=ops, num_process=count)
        found[f"fe, num_process={count}"] = fe_runner(pipeline)
    return found


def small_images(count: int) -> dict[str, Runner]:
    train, _ = fashion_mnist.load_data()
    images = np.pad(np.asarray(train["x"])[:count], ((0, 0), (2, 2), (2, 2)))[..., None].repeat(3, -1)
    labels = np.asarray(train["y"])[:count]
    ops = [
        Normalize("x", "x"),
        PadIfNeeded(40, 40, image_in="x"),
        RandomCrop(32, 32, image_in="x"),
        Sometimes(HorizontalFlip(image_in="x")),
        CoarseDropout("x", "x", max_holes=1),
        ChannelTranspose("x", "x"),
        Onehot("y", "y", 10),
    ]
    transforms = [
        A.Normalize(),
        A.PadIfNeeded(40, 40, border_mode=cv2.BORDER_REFLECT_101),
        A.RandomCrop(32, 32),
        A.HorizontalFlip(p=0.5),
        A.CoarseDropout(num_holes_range=(1, 1), hole_height_range=(8, 8), hole_width_range=(8, 8), p=1),
    ]
    return runners(NumpyDataset({"x": images, "y": labels}), ops, Peer(images, labels, transforms, 10), 512)


def photos(count: int, folder: Path) -> dict[str, Runner]:
    """JPEGs of about 500x375, cut from the two photos in scikit-learn."""
    rng, sources = np.random.default_rng(0), load_sample_images().images
    paths = [folder / str(number % 2) / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        top, left = rng.integers(0, 50), rng.integers(0, 100)
        crop = sources[number % 2][top : top + 375, left : left + rng.integers(460, 540), ::-1]
        path.parent.mkdir(exist_ok=True)
        cv2.imwrite(str(path), crop, [cv2.IMWRITE_JPEG_QUALITY, 90])
    ops = [
        ReadImage("x", "x"),
        Resize(256, 256, image_in="x"),
        RandomCrop(224, 224, image_in="x"),
        Sometimes(HorizontalFlip(image_in="x")),
        Normalize("x", "x"),
        ChannelTranspose("x", "x"),
        Onehot("y", "y", 2),
    ]
    transforms = [A.Resize(256, 256), A.RandomCrop(224, 224), A.HorizontalFlip(p=0.5), A.Normalize()]
    peer = Peer([str(path) for path in paths], [number % 2 for number in range(count)], transforms, 2)
    return runners(LabeledDirDataset(folder), ops, peer, 64)


def large_photos(count: int, folder: Path, detailed: bool) -> dict[str, Runner]:
    """JPEGs of 2048x1536: a photo of scikit-learn, enlarged or, if `detailed`, tiled at its own size."""
    rng, sources = np.random.default_rng(0), load_sample_images().images
    paths = [folder / str(number % 2) / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        crop = sources[number % 2][rng.integers(0, 40) :, rng.integers(0, 100) :, ::-1]
        image = (
            np.tile(crop, (4, 4, 1))[:1536, :2048]
            if detailed
            else cv2.resize(crop, (2048, 1536), None, 0, 0, cv2.INTER_CUBIC)
        )
        path.parent.mkdir(exist_ok=True)
        cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 90])
    print(
        f"\nThe next files have {statistics.mean(path.stat().st_size for path in paths) / 1000:.0f} kB on average.",
        end="",
    )
    transforms = [A.Resize(224, 224), A.HorizontalFlip(p=0.5), A.Normalize()]
    peer = Peer([str(path) for path in paths], [number % 2 for number in range(count)], transforms, 2)
    found = {PEER: peer_runner(peer, 32)}
    for name, min_side, scaled in (
        ("fe", None, True),
        ("fe, min_side=224", 224, True),
        ("the same, as uint8", 224, False),
    ):
        ops = [
            ReadImage("x", "x", min_side=min_side),
            Resize(224, 224, image_in="x"),
            Sometimes(HorizontalFlip(image_in="x")),
            *[Normalize("x", "x")] * scaled,
            ChannelTranspose("x", "x"),
            Onehot("y", "y", 2),
        ]
        found[name] = fe_runner(fe.Pipeline(LabeledDirDataset(folder), batch_size=32, ops=ops, num_process=2))
    return found


def compare(title: str, found: dict[str, Runner], rounds: int) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in found}
    for epoch in range(1, rounds + 3):
        for name, runner in found.items():
            start = time.perf_counter()
            samples = sum(len(batch["x"]) for batch in runner(epoch))
            if epoch > 2:
                speeds[name].append(samples / (time.perf_counter() - start))
    print(f"\n{title}\n{'':<30}{'samples/s':>10}{'min':>9}{'max':>9}{'ratio':>8}")
    for name, values in speeds.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(values, speeds[PEER], strict=True))
        print(f"{name:<30}{statistics.median(values):>10.0f}{min(values):>9.0f}{max(values):>9.0f}{ratio:>8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5, help="timed epochs of each runner")
    parser.add_argument("--small", type=int, default=50_000, help="32x32 images in an epoch; 0 leaves them out")
    parser.add_argument("--photos", type=int, default=1024, help="JPEG files in an epoch; 0 leaves them out")
    parser.add_argument("--large", type=int, default=256, help="3-megapixel files in an epoch; 0 leaves them out")
    args = parser.parse_args()
    if args.small:
        compare("Fashion-MNIST as 32x32x3, batch 512", small_images(args.small), args.rounds)
    if args.photos:
        with tempfile.TemporaryDirectory() as folder:
            compare("A folder of JPEGs to 224x224, batch 64", photos(args.photos, Path(folder)), args.rounds)
    for kind in ("smooth", "detailed") if args.large else ():
        with tempfile.TemporaryDirectory() as folder:
            found = large_photos(args.large, Path(folder), kind == "detailed")
            compare(f"3-megapixel JPEGs, {kind}, to 224x224, batch 32, 2 workers each", found, args.rounds)


if __name__ == "__main__":
    main()
