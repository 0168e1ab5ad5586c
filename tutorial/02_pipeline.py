# %% [markdown]
# # The Pipeline
#
# A Pipeline turns data sets into batches. It needs neither a model nor a framework, so you can look at every step.

# %%
from pathlib import Path

import numpy as np
from PIL import Image

import fe
from fe.dataset import LabeledDirDataset
from fe.dataset.data import skl_digits
from fe.op.numpyop import Batch, LambdaOp, NumpyOp, RemoveIf
from fe.op.numpyop.meta import OneOf, Sometimes
from fe.op.numpyop.multivariate import Resize, Rotate
from fe.op.numpyop.univariate import Binarize, GaussianNoise, Minmax, ReadImage
from fe.util import BatchDisplay, GridDisplay

fe.enable_deterministic(0)
digits = skl_digits.load_data()

# %% [markdown]
# ## Ops read keys and write keys
#
# An op that writes a new key leaves the old one in place. Here a mask is derived from each image by a threshold, and
# `Rotate` then turns the two by the same angle.

# %%
pipeline = fe.Pipeline(
    digits,
    batch_size=3,
    ops=[
        Minmax("x", "x"),
        Resize(32, 32, image_in="x"),
        Binarize(0.5, inputs="x", outputs="mask"),
        Rotate(limit=45, image_in="x", image_out="turned", mask_in="mask", border_mode="constant"),
    ],
)
batch = pipeline.get_results()
before = BatchDisplay(image=batch["x"], title="x")
after = BatchDisplay(image=batch["turned"], masks=batch["mask"], title="turned, mask")
GridDisplay([before, after]).show()

# %% [markdown]
# ## Modes
#
# There are four: train, eval, test and infer. An op runs in all of them unless `mode` names some, or leaves one out as
# in `"!infer"`. `Sometimes` and `OneOf` decide anew for each sample. `transform` tries the ops on a single one.

# %%
augment = OneOf(Rotate(limit=15, image_in="x", mode="train"), GaussianNoise("x", "x", mode="train"))
pipeline = fe.Pipeline(digits, batch_size=32, validation_split=0.2, ops=[Minmax("x", "x"), Sometimes(augment, 0.8)])

for mode in ("train", "eval"):
    versions = {pipeline.transform(digits[0], mode)["x"].tobytes() for _ in range(10)}
    print(f"{mode}: {len(versions)} distinct result(s) in 10 tries")

# %% [markdown]
# ## Your own op
#
# `LambdaOp` wraps a function. For more, subclass `NumpyOp`: `forward` gets one sample's value, or a list of values if
# `inputs` is a list. Just call `np.random`, which is seeded for each sample.


# %%
class DropRow(NumpyOp):
    def forward(self, data, state):
        data[np.random.randint(len(data))] = 0  # `data` is a copy.
        return data


ops = [DropRow("x", "x", mode="train"), LambdaOp(lambda y: y % 2, inputs="y", outputs="odd")]


def first_batch(epoch, workers):
    with fe.Pipeline(digits, batch_size=32, ops=ops, num_process=workers)("train", epoch) as loader:
        return next(iter(loader))["x"]


# %% [markdown]
# A batch depends on the seed and the epoch, and not on how many processes load it.

# %%
assert np.array_equal(first_batch(epoch=1, workers=0), first_batch(epoch=1, workers=2))
assert not np.array_equal(first_batch(epoch=1, workers=0), first_batch(epoch=2, workers=0))

# %% [markdown]
# ## Filtering and padding
#
# `RemoveIf` leaves samples out, and later ones fill the batch. `Batch` pads samples of unequal length, such as these
# lists of each digit's darkest pixels.

# %%
ops = [
    RemoveIf(lambda y: y < 5, inputs="y"),
    LambdaOp(lambda x: np.flatnonzero(x == 16), inputs="x", outputs="darkest"),
    Batch(batch_size=4, pad_value=-1),
]
batch = fe.Pipeline(digits, ops=ops).get_results()
print(batch["y"], batch["darkest"], sep="\n")

# %% [markdown]
# ## Your own files
#
# With a folder for each class, `LabeledDirDataset` gives paths and labels, and `ReadImage` opens the files. We write
# some digits to disk to have such a folder.

# %%
for index in range(60):
    folder = Path("runs/images", "odd" if digits[index]["y"] % 2 else "even")
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray((digits[index]["x"] * 15).astype("uint8")).save(folder / f"{index}.png")

files = LabeledDirDataset("runs/images")
print(files.mapping, files[0]["y"], Path(files[0]["x"]).name)

pipeline = fe.Pipeline(files, batch_size=16, ops=[ReadImage("x", "x", color_flag="gray"), Minmax("x", "x")])
with pipeline("train") as loader:
    print([batch["x"].shape for batch in loader])

# %% [markdown]
# The manual has the other [data sets](../docs/data.md), all the [ops](../docs/numpy-ops.md), and the rules for
# [workers and bad samples](../docs/pipeline.md).
#
# Next: [the Network](03_network.py).
