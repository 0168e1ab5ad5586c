import warnings

import pytest

from fe.op.numpyop import NumpyOp
from fe.op.tensorop import TensorOp
from fe.trace import Trace
from fe.trace.metric import Accuracy


def define(base, *names):
    return type("Mine", (base,), {"__module__": __name__, **{name: lambda self, *args: None for name in names}})


@pytest.mark.parametrize(
    ("base", "name", "hint"),
    [
        (TensorOp, "foward", "Did you mean 'forward'"),
        (TensorOp, "call", "Did you mean 'forward'"),
        (NumpyOp, "__call__", "Did you mean 'forward'"),
        (Trace, "on_epoch_ended", "Did you mean 'on_epoch_end'"),
        (Trace, "on_train_begin", "on_batch_end, on_begin, on_close, on_end"),
        (Accuracy, "on_validation_epoch_end", "on_epoch_end"),
    ],
)
def test_a_misnamed_method_warns_at_the_users_line(base, name, hint):
    with pytest.warns(UserWarning, match=f"never calls Mine.{name}.*{hint}") as caught:
        define(base, name)
    assert [warning.filename for warning in caught] == [__file__]


def test_helpers_do_not_warn():
    with warnings.catch_warnings(action="error"):
        define(TensorOp, "forward", "__call__", "forwards")
        define(TensorOp, "_forward")
        define(Trace, "on_epoch_end", "on_improvement", "__call__")

        class ByMode(Trace):
            def on_epoch_end(self, data):
                self.on_train_epoch_end(data)

            def on_train_epoch_end(self, data):
                pass
