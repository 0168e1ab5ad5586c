"""`fe` on either framework, with its defaults but for printing."""

from typing import Any

import fe
from fe.dataset import NumpyDataset
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from race.session import Session
from race.workloads import MARGIN


class Turns(Trace):
    """It has a batch hook in the first epoch only, so that no timed step pays for it."""

    def __init__(self, session: Session) -> None:
        super().__init__(mode="train")
        self._epoch_ended = session.epoch_ended
        self.on_batch_end = lambda data: session.step_ended()

    def on_epoch_end(self, data: Any) -> None:
        vars(self).pop("on_batch_end", None)
        self._epoch_ended()


def fit(session: Session, **options: Any) -> int:
    workload, arrays = session.workload, session.arrays
    pipeline = fe.Pipeline(
        NumpyDataset({"x": arrays.x, "y": arrays.y}),
        batch_size=workload.batch_size,
        ops=_image_ops(session) if workload.images else None,
    )
    model = fe.build(session.make_model, "adam")
    network = fe.Network(
        [
            ModelOp(model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce", from_logits=not workload.images),
            UpdateOp(model, "ce"),
        ]
    )
    estimator = fe.Estimator(pipeline, network, session.epochs, traces=Turns(session), **options)
    estimator.fit(verbose=0)
    return estimator.system.global_step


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
