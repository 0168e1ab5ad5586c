import torch

import fe
from fe.dataset import CSVDataset
from fe.op.numpyop import LambdaOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.io import ModelSaver, RestoreWizard, Traceability


def get_estimator(lr=0.1, out="out"):
    row = LambdaOp(lambda x: [float(x)], "x", "x")
    pipeline = fe.Pipeline(CSVDataset("train.csv"), None, CSVDataset("test.csv"), 2, row, num_process=0)
    model = fe.build(lambda: torch.nn.Linear(1, 1), lambda weights: torch.optim.SGD(weights, lr), model_name="model")
    network = fe.Network([ModelOp(model, "x", "p"), MeanSquaredError(("p", "y"), "mse"), UpdateOp(model, "mse")])
    traces = [ModelSaver(model, out), RestoreWizard(f"{out}/state", keep=1), Traceability(out)]
    return fe.Estimator(pipeline, network, 2, traces=traces)
