"""A GAN: two models, two losses of its own, and two updates from one forward pass."""

import fastestimator as fe
import torch
from fastestimator.backend import binary_crossentropy
from fastestimator.dataset import NumpyDataset
from fastestimator.op.tensorop import TensorOp
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fixed import points, torch_mlp


class GLoss(TensorOp):
    def forward(self, data, state):
        return binary_crossentropy(y_pred=data, y_true=torch.ones_like(data), from_logits=True)


class DLoss(TensorOp):
    def forward(self, data, state):
        true_score, fake_score = data
        real_loss = binary_crossentropy(y_pred=true_score, y_true=torch.ones_like(true_score), from_logits=True)
        fake_loss = binary_crossentropy(y_pred=fake_score, y_true=torch.zeros_like(fake_score), from_logits=True)
        return real_loss + fake_loss


def get_estimator(epochs=6):
    data = NumpyDataset({"x": points(16, seed=1)["x"], "z": points(16, seed=2)["x"]})
    generator, discriminator = fe.build(
        model_fn=lambda: [torch_mlp(4, 4, softmax=False, seed=1), torch_mlp(4, 1, softmax=False, seed=2)],
        optimizer_fn=["adam", "sgd"],
        model_name=["generator", "discriminator"],
    )
    network = fe.Network(
        ops=[
            ModelOp(model=generator, inputs="z", outputs="x_fake"),
            ModelOp(model=discriminator, inputs="x_fake", outputs="fake_score"),
            GLoss(inputs="fake_score", outputs="gloss"),
            ModelOp(model=discriminator, inputs="x", outputs="true_score"),
            DLoss(inputs=("true_score", "fake_score"), outputs="dloss"),
            UpdateOp(model=generator, loss_name="gloss", defer=True),
            UpdateOp(model=discriminator, loss_name="dloss"),
        ]
    )
    pipeline = fe.Pipeline(train_data=data, batch_size=16, num_process=0)
    return fe.Estimator(pipeline=pipeline, network=network, epochs=epochs, log_steps=1)
