import copy

import cloudpickle
import numpy as np
import pytest
from metric_runs import feed, logs

from fe._core.data import Data
from fe.trace import Trace
from fe.trace.meta import per_ds
from fe.trace.metric import Accuracy

EXPECTED = {"total": 7, "total|a": 3, "total|b": 4}


@per_ds
class Total(Trace):
    def __init__(self, scale=1, **kwargs):
        super().__init__(inputs=("y", "p"), outputs="total", **kwargs)
        self.scale = scale

    def on_begin(self, data):
        self.epochs = 0

    def on_epoch_begin(self, data):
        self.values = []

    def on_batch_end(self, data):
        self.values.extend(data["y"])

    def on_epoch_end(self, data):
        self.epochs += 1
        data.write_with_log("total", self.scale * sum(self.values))

    def on_end(self, data):
        data.write_without_log("epochs", self.epochs)


def begin(trace):
    trace.on_begin(Data())
    trace.on_epoch_begin(Data())
    return trace


def see(trace, ds_id, *values):
    return feed(trace, np.array(values), np.array(values), 1, ds_id)


def epoch(trace):
    return logs(see(see(begin(trace), "a", 1, 2), "b", 4))


def test_each_data_set_is_reported_in_the_epochs_that_have_it():
    trace = Total()
    assert epoch(trace) == EXPECTED
    assert trace.get_outputs(["a", "b"]) == list(EXPECTED)
    trace.on_epoch_begin(Data())
    assert logs(see(trace, "b", 5)) == {"total": 5, "total|b": 5}
    trace.on_end(end := Data())
    assert dict(end) == {"epochs": 2, "epochs|a": 1, "epochs|b": 2}
    assert not end.read_logs()


def test_unnamed_data_and_per_ds_false_report_once():
    assert logs(see(begin(Total()), None, 1, 2)) == {"total": 3}
    assert epoch(Total(2, per_ds=False)) == {"total": 14}
    assert Total(per_ds=False).get_outputs(["a"]) == ["total"]


def test_a_class_may_have_its_own_per_ds_argument_and_a_decorated_parent():
    @per_ds
    class Doubled(Total):
        def __init__(self, per_ds=True):
            super().__init__(scale=2)

    assert epoch(Doubled()) == {key: 2 * value for key, value in EXPECTED.items()}
    assert epoch(Doubled(False)) == {"total": 14}


@per_ds
class Saved(Total):
    def state_dict(self):
        return {"sum": sum(self.values)}

    def load_state_dict(self, state):
        self.values = [state["sum"]]


@pytest.mark.parametrize("kind", [Total, Saved])
def test_resumes_within_a_data_set(kind):
    resumed = begin(kind())
    resumed.load_state_dict(see(begin(kind()), "a", 1).state_dict())
    assert logs(see(see(resumed, "a", 2), "b", 4)) == EXPECTED


def test_attributes_that_cannot_be_saved_are_named():
    trace = begin(Total())
    trace.seen = iter([1, 2])
    with pytest.warns(UserWarning, match="cannot save seen"):
        trace.state_dict()


def test_survives_being_copied_or_sent_to_a_worker():
    for clone in (copy.deepcopy(Total(3)), cloudpickle.loads(cloudpickle.dumps(Total(3)))):
        assert epoch(clone)["total|a"] == 9


def test_a_metric_is_not_split_twice():
    assert list(epoch(per_ds(Accuracy)("y", "p"))) == ["accuracy", "accuracy|a", "accuracy|b"]


def test_only_trace_classes_are_decorated():
    with pytest.raises(TypeError, match="subclass of Trace"):
        per_ds(Total())
