"""`fe` on either framework, with its defaults but for printing."""

from typing import Any

import fe
from fe.dataset import NumpyDataset
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from race.session import Session
from race.workloads import MARGIN

Parts = tuple[list[Any], list[Trace]]
"""The ops of a Network, and the traces."""


class Turns(Trace):
    """It has a batch hook in the first epoch only, so that no timed step pays for it."""

    def __init__(self, session: Session) -> None:
        super().__init__(mode="train")
        self._epoch_ended = session.epoch_ended
        self.on_batch_end = lambda data: session.step_ended()

    def on_epoch_end(self, data: Any) -> None:
        vars(self).pop("on_batch_end", None)
        self._epoch_ended()


def fit(session: Session, compile: bool = False, **options: Any) -> int:
    workload, arrays = session.workload, session.arrays
    pipeline = fe.Pipeline(
        NumpyDataset({"x": arrays.x, "y": arrays.y}),
        batch_size=workload.batch_size,
        ops=_image_ops(session) if workload.images else None,
    )
    ops, traces = {"transformer": _language, "gan": _gan, "loop": _loop}.get(workload.name, _classifier)(session)
    network = fe.Network(ops, compile=compile)
    estimator = fe.Estimator(pipeline, network, session.epochs, traces=[*traces, Turns(session)], **options)
    estimator.fit(verbose=0)
    return estimator.system.global_step


def _classifier(session: Session) -> Parts:
    model = fe.build(session.make_model, "adam")
    loss = CrossEntropy(("y_pred", "y"), "ce", from_logits=not session.workload.images)
    return [ModelOp(model, "x", "y_pred"), loss, UpdateOp(model, "ce")], []


def _language(session: Session) -> Parts:
    from fe.trace.adapt import LRScheduler
    from race.torch_models import CLIP_NORM, adamw, rate

    model = fe.build(session.make_model, adamw)
    loss, update = CrossEntropy(("y_pred", "y"), "ce", from_logits=True), UpdateOp(model, "ce", clip_norm=CLIP_NORM)
    return [ModelOp(model, "x", "y_pred"), loss, update], [LRScheduler(model, rate)]


def _gan(session: Session) -> Parts:
    from race.torch_models import gan_losses, noise_for

    gan = session.make_model()
    generator, critic = fe.build(lambda: gan.generator, "adam"), fe.build(lambda: gan.critic, "adam")
    return [
        LambdaOp(noise_for, "x", "noise"),
        ModelOp(generator, "noise", "made"),
        ModelOp(critic, "x", "real"),
        ModelOp(critic, "made", "fake"),
        LambdaOp(gan_losses, ("real", "fake"), ("generator_loss", "critic_loss")),
        UpdateOp(generator, "generator_loss"),
        UpdateOp(critic, "critic_loss"),
    ], []


def _loop(session: Session) -> Parts:
    """The predicate is the Network's, so each part of the model is a model of its own."""
    from fe.op.tensorop.meta import Repeat
    from race.torch_models import MOST_PASSES, TOLERANCE

    whole = session.make_model()
    first, again, last = (fe.build(lambda part=part: part, "adam") for part in (whole.first, whole.again, whole.last))
    return [
        ModelOp(first, "x", "given"),
        LambdaOp(lambda given: given, "given", "state"),
        Repeat(ModelOp(again, ("given", "state"), ("state", "change")), lambda change: change > TOLERANCE, MOST_PASSES),
        ModelOp(last, "state", "y_pred"),
        CrossEntropy(("y_pred", "y"), "ce", from_logits=True),
        *(UpdateOp(model, "ce") for model in (first, again, last)),
    ], []


def _image_ops(session: Session) -> list[Any]:
    from fe.op.numpyop.univariate import ChannelTranspose, Minmax

    ops: list[Any] = []
    if session.workload.augment:
        from fe.op.numpyop.meta import Sometimes
        from fe.op.numpyop.multivariate import HorizontalFlip, PadIfNeeded, RandomCrop

        side = session.arrays.x.shape[1]
        ops += [
            PadIfNeeded(side + 2 * MARGIN, side + 2 * MARGIN, border_mode="constant", image_in="x"),
            RandomCrop(side, side, image_in="x"),
            Sometimes(HorizontalFlip(image_in="x")),
        ]
    ops.append(Minmax("x", "x"))
    return [*ops, ChannelTranspose("x", "x")] if session.runner.framework == "torch" else ops
