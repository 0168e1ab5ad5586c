"""Measure the leakage check's search for copies of images: its misses, its false alarms, and how its time grows.

Usage: python benchmark/leakage.py [--copies 500]
"""

import argparse
import io
import time

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from fe._report.copies import find_copies, sketch
from fe.dataset.data import fashion_mnist


def resized(image, scale, method):
    return image.resize((round(image.width * scale), round(image.height * scale)), method)


def jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


CHANGES = {
    "JPEG 90": lambda image: jpeg(image, 90),
    "JPEG 50": lambda image: jpeg(image, 50),
    "2x, bicubic": lambda image: resized(image, 2, Image.BICUBIC),
    "0.75x, Lanczos": lambda image: resized(image, 0.75, Image.LANCZOS),
    "0.75x, bilinear, JPEG 75": lambda image: jpeg(resized(image, 0.75, Image.BILINEAR), 75),
    "0.75x, nearest": lambda image: resized(image, 0.75, Image.NEAREST),
}


def sketches(images):
    return np.stack([sketch(np.asarray(image)) for image in images])


def measure(name, train, test, copies):
    originals = sketches(train)
    print(f"{name}: {len(train):,} originals")
    for change, make in CHANGES.items():
        found = find_copies(originals, sketches(make(Image.fromarray(image)) for image in train[:copies]))
        print(f"  missed, {change}: {np.mean(found < 0):.1%} of {len(found)}")
    alarms = int(np.sum(find_copies(originals, sketches(test)) >= 0))
    print(f"  false alarms: {alarms} of {len(test):,} other images ({alarms / len(test):.2%})")
    return originals


def crops(photos, count, rng):
    corners = [(photo, rng.integers(len(photo) - 127), rng.integers(photo.shape[1] - 127)) for photo in photos * count]
    return [photo[top : top + 128, left : left + 128] for photo, top, left in corners]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=500)
    copies = parser.parse_args().copies
    rng, photos = np.random.default_rng(0), load_sample_images().images
    left, right = [photo[:, :320] for photo in photos], [photo[:, 320:] for photo in photos]
    measure("Crops of two photos, 128x128", crops(left, 250, rng), crops(right, 500, rng), copies)
    train, test = ([data[at]["x"] for at in range(len(data))] for data in fashion_mnist.load_data())
    originals = measure("Fashion-MNIST, 28x28", train, test, copies)
    for count in (7_500, 15_000, 30_000, 60_000):
        start = time.process_time()
        find_copies(originals[: count * 5 // 6], originals[count * 5 // 6 : count])
        print(f"search among {count:,} images: {time.process_time() - start:.2f} s of CPU")


if __name__ == "__main__":
    main()
