"""Ignite's supervised trainer, with no handler that runs in a timed step."""

import functools

import torch
from ignite.engine import Events, create_supervised_trainer

from race.on_torch import data_loader, steps_of
from race.session import Session
from race.torch_models import loss_of


def fit(session: Session) -> int:
    model = session.make_model()
    optimizer = torch.optim.Adam(model.parameters())
    trainer = create_supervised_trainer(model, optimizer, functools.partial(loss_of, session.workload))
    first_steps = trainer.add_event_handler(Events.ITERATION_COMPLETED, session.step_ended)
    trainer.add_event_handler(Events.EPOCH_COMPLETED(once=1), first_steps.remove)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, session.epoch_ended)
    trainer.run(data_loader(session), max_epochs=session.epochs)
    return steps_of(optimizer)
