"""Data and starting weights that are the same under any library.

Both libraries shuffle in their own way, so a script without randomness trains on its whole data set in each step.
"""

import numpy as np


def points(count, seed, classes=3):
    rng = np.random.RandomState(seed)
    y = rng.randint(classes, size=count)
    return {"x": (rng.normal(size=(count, 4)) + np.eye(4)[y]).astype("float32"), "y": y}


def images(count, seed, shape=(18, 18)):
    rng = np.random.RandomState(seed)
    y = rng.randint(3, size=count)
    x = rng.randint(0, 120, size=(count, *shape)).astype("uint8")
    for image, label in zip(x, y, strict=True):
        image[6 * label : 6 * label + 6] += 120
    return {"x": x, "y": y}


def with_weights(model, seed=0, scale=0.3):
    rng = np.random.RandomState(seed)
    if hasattr(model, "set_weights"):
        model.set_weights([rng.normal(0, scale, weight.shape) for weight in model.get_weights()])
    else:
        for weight in model.parameters():
            weight.data.copy_(weight.new_tensor(rng.normal(0, scale, tuple(weight.shape))))
    return model


def torch_mlp(inputs=4, outputs=3, softmax=True, seed=0):
    from torch import nn

    layers = [nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs)]
    return with_weights(nn.Sequential(*layers, *[nn.Softmax(-1)] * softmax), seed)


def keras_mlp(inputs=4, outputs=3, softmax=True, seed=0):
    from tensorflow import keras

    last = keras.layers.Dense(outputs, activation="softmax" if softmax else None)
    return with_weights(
        keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(8, activation="tanh"), last]), seed
    )
