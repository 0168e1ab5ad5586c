"""The Estimator's `predict` and `export`."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fe import _inference
from fe._core.files import Location, PathLike, as_path
from fe._core.keys import Keys
from fe._plan.node import Node
from fe.backend._dispatch import backend_module, handle_of
from fe.backend._handle import ModelHandle
from fe.schedule.schedule import Scheduler, all_values
from fe.trace.trace import Trace

if TYPE_CHECKING:
    from fe.network import Network
    from fe.pipeline import Pipeline
    from fe.summary import System


class InferenceMethods:
    """What an Estimator does in infer mode. Schedulers take the epoch at which `fit` ended, or else the last."""

    pipeline: "Pipeline"
    network: "Network"
    traces: list[Trace | Scheduler]
    system: "System"

    def _trained_pass(self, action: str) -> int:
        """See that the models have their trained weights for `action`, and return the pass at which training ended."""
        raise NotImplementedError

    def predict(
        self,
        data: Any,
        keys: Keys = None,
        keep: Keys = (),
        batch_size: int | None = None,
        *,
        stream: bool = False,
        ds_id: str | None = None,
    ) -> Any:
        """Run the infer-mode Pipeline and Network on data that needs no labels.

        Ops that need a key which the data lacks are left out, and so is RemoveIf: each sample gets a row.

        Args:
            data: An array or a list of samples, a dict of columns, a table, a data set or an iterable of samples; or
                the path of a folder of images or volumes, of one of those, or of a CSV, Parquet, `.npy` or `.npz` file.
            keys: The keys to return. By default, the models' outputs and all that is computed from them.
            keep: Keys of the data to copy into the results as they are, such as an id.
            batch_size: By default the Pipeline's, or else 32. For volumes it is 1.
            stream: Return an iterator with the results of one batch at a time, so that memory stays flat.
            ds_id: The data set whose ops to run, if the ops differ between data sets.

        Returns:
            `Predictions`: an array for each key, in the order of the data. For a folder, `"file"` names each image.
        """
        return self._predictor(ds_id, "predict").predict(data, keys, keep, batch_size, stream)

    def export(
        self,
        path: PathLike,
        *,
        keys: Keys = None,
        class_names: Sequence[str] | Mapping[str, int] | None = None,
        example: Any = None,
        ds_id: str | None = None,
    ) -> Location:
        """Write the infer-mode ops and the models to one file, which `fe.load` reads without the training script.

        The file is written only if it loads and predicts as this Estimator does. It holds no sample of the data.
        A name that ends in `.onnx` gives an ONNX model, which runs without fe. That needs the extra `onnx`.

        Args:
            path: The file or URI, such as "model.fe" or "model.onnx".
            keys: The keys that it predicts. By default, the models' outputs and all that follows from them alone.
            class_names: The name of each class in order, or a dict from name to label. By default, the class folders
                of the training data.
            example: A few samples, in any form that `predict` takes, from which the inputs' shapes and types are
                read. By default, some of the Pipeline's data.
            ds_id: The data set whose ops to store, if the ops differ between data sets.

        Returns:
            The path of the file.
        """
        with ExitStack() as stack:
            for handle in filter(ModelHandle.sharded_weights, map(handle_of, self.network.runtime.models())):
                stack.enter_context(backend_module("torch", "sharded").gathered(handle))
            predictor = self._predictor(ds_id, "export")
            for trace in all_values(self.traces):
                if isinstance(trace, Trace) and (on_export := trace.__fe_spec__().on_export):
                    stack.enter_context(on_export(as_path(path), self.system))
            return _inference.export(predictor, self.pipeline, path, keys, class_names, example)

    def _predictor(self, ds_id: str | None, action: str) -> "_inference.Predictor":
        epoch = self._trained_pass(action)
        predictor = _inference.Predictor.of(self.pipeline, self.network, epoch, ds_id)
        decided = (Node(decision.op, f"decision on {key}") for key, decision in self.system.engine.decisions.items())
        predictor.recipe = replace(predictor.recipe, pops=(*predictor.recipe.pops, *decided))
        return predictor
