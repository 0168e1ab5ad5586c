"""Lightning, with no logger, checkpoints or progress bar."""

from typing import Any

import lightning
import torch

from race.on_torch import data_loader, steps_of
from race.session import Session
from race.torch_models import loss_of


class Classifier(lightning.LightningModule):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.model = session, session.make_model()

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        x, y = batch
        return loss_of(self.session.workload, self.model(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())

    def on_train_batch_end(self, *_: Any) -> None:
        self.session.step_ended()

    def on_train_epoch_end(self) -> None:
        self.session.epoch_ended()


def fit(session: Session) -> int:
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=session.epochs, barebones=True)
    trainer.fit(Classifier(session), data_loader(session))
    return steps_of(trainer.optimizers[0])
