import numpy as np
import pytest
import torchmetrics
from metric_runs import classified, feed, logs, native
from scipy.stats import pearsonr
from sklearn import metrics
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassPrecision

from fe._core.errors import GraphError
from fe._state.codec import pack, unpack
from fe.trace.metric import TorchMetric

TRUE, PRED = classified(0, 3)
BOTH = torchmetrics.MetricCollection({"f1": MulticlassF1Score(3), "precision": MulticlassPrecision(3)})
CASES = {
    "lists": (
        MulticlassAUROC(3),
        PRED,
        TRUE,
        {"multiclass_auroc": metrics.roc_auc_score(TRUE, PRED, multi_class="ovr")},
    ),
    "moments": (
        torchmetrics.PearsonCorrCoef(),
        PRED[:, 0],
        PRED[:, 1],
        {"pearson_corr_coef": pearsonr(*PRED.T[:2])[0]},
    ),
    "collection": (
        BOTH,
        PRED,
        TRUE,
        {
            "f1": metrics.f1_score(TRUE, PRED.argmax(1), average="macro"),
            "precision": metrics.precision_score(TRUE, PRED.argmax(1), average="macro"),
        },
    ),
}


@pytest.mark.filterwarnings("error:The ``compute`` method")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("cut", [14, 40])
def test_a_metric_is_exact_across_a_resume(framework, name, cut):
    metric, pred, true, expected = CASES[name]
    pred, true = native(framework, pred), native(framework, true)
    saved = feed(TorchMetric(metric, ("p", "y")), pred[:cut], true[:cut], 7).state_dict()
    resumed = TorchMetric(metric, ("p", "y"))
    resumed.load_state_dict(unpack(pack(saved)))
    assert logs(feed(resumed, pred[cut:], true[cut:], 7)) == pytest.approx(expected, abs=1e-5)


def test_text_is_passed_on_and_each_epoch_starts_afresh():
    trace = TorchMetric(torchmetrics.text.WordErrorRate(), ("p", "y"), "wer")
    feed(trace, np.array(["x y"]), np.array(["a b"])).on_epoch_begin(None)
    assert logs(feed(trace, np.array([b"a b c x"]), np.array([b"a b c d"]))) == {"wer": 0.25}
    assert trace.__fe_spec__().higher_is_better("wer") is False


def test_mistakes():
    with pytest.raises(TypeError, match="an instance"):
        TorchMetric(MulticlassAUROC, ("p", "y"))
    with pytest.raises(GraphError, match="Did you mean 'precision'"):
        logs(feed(TorchMetric(BOTH, ("p", "y"), "precison"), PRED, TRUE))
