"""Load what `Estimator.export` wrote."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fe._core.errors import DataError
from fe._core.files import PathLike, as_path
from fe._core.keys import Keys
from fe._core.modes import Phase
from fe._core.seeds import host_rng_kept
from fe._inference import selftest
from fe._inference.archive import Contents, damaged, read_archive
from fe._inference.codec import Decoder, UntrustedCode
from fe._inference.migration import upgraded
from fe._inference.predictor import Predictor
from fe._inference.recipe import Recipe
from fe._inference.volumes import volume_readers
from fe.backend._dispatch import MODULES, backend_module, get_framework, handle_of
from fe.dataset._columns import Reading
from fe.dataset._files import existing_path
from fe.network import Network, build

STAGES = ("before", "after", "nodes", "pops")


def load(path: PathLike, trust_code: bool = False, *, device: Any = None) -> "Bundle":
    """Load a bundle that `Estimator.export` wrote, and run its self-test.

    Args:
        path: The file or URI.
        trust_code: Import the classes and functions outside fe that the bundle names, which runs their code.
            Without it, such a bundle is refused, with their names.
        device: Where to predict, as for a Network. It need not be where the bundle was exported.
    """
    bundle = Bundle(existing_path(path), trust_code, device)
    if fault := bundle._self_test():
        raise DataError(
            f"The bundle {bundle.path} fails its self-test: {fault}. It was changed after export, or the code that it "
            f"uses was. Export it again. It was written by {_writers(bundle._manifest)}."
        )
    return bundle


def tolerance_of(manifest: Mapping[str, Any], usual: float) -> float:
    """By how much two runs of a bundle's models may differ."""
    return 0.1 if any(model["precision"] for model in manifest["models"]) else usual


def _writers(manifest: Mapping[str, Any]) -> str:
    """The versions of fe and of the framework that wrote a bundle, and the fix if the one here is another."""
    text, models = f"fe {manifest.get('fe_version')}", manifest.get("models")
    first = models[0] if isinstance(models, list) and models and isinstance(models[0], dict) else {}
    for library in ("torch", "keras"):
        if version := first.get(f"{library}_version"):
            here = getattr(sys.modules.get(library), "__version__", version)
            text += f" with {library} {version}"
            if str(version).partition("+")[0] != str(here).partition("+")[0]:
                text += f", and this is {library} {here}. Install that version, or export it with this one"
    return text


class Bundle:
    """Exported ops and models, ready to predict. `fe.load` makes one.

    Attributes:
        path: The file.
        framework: "torch" or "tf".
        inputs: For each key that it takes, the `shape` and `dtype` that a sample had in training.
        keys: The keys that it predicts.
        class_names: The name of each class, or None if they are not known.
        reads_volumes: Whether it reads files with ReadVolume, so that its predictions have `to_volumes`.
    """

    def __init__(self, path: str, trust_code: bool, device: Any = None) -> None:
        contents = read_archive(path)
        self.path = path = str(as_path(path))
        manifest = contents.manifest
        if manifest.get("framework") not in MODULES:
            raise damaged(path, "it names no framework")
        self.framework, self._manifest = manifest["framework"], manifest
        if device is not None:
            device = get_framework(self.framework).find_device(device)
        try:
            if manifest.get("code") and not trust_code:
                raise UntrustedCode(", ".join(manifest["code"]))
            backend = backend_module(self.framework, "bundle")
            framework = get_framework(self.framework)
            with host_rng_kept(), framework.using(device or framework.device):
                self._restore(contents, backend, trust_code)
        except UntrustedCode as code:
            raise DataError(
                f"The bundle {path} uses code outside fe: {code}. Importing that runs it. If you trust the bundle, "
                "load it with trust_code=True, or pass --trust-code to fe predict."
            ) from None
        except ImportError as error:
            if error.name == MODULES[self.framework]:
                raise
            old = error.name == "fastestimator"
            fix = "Import fe.compat first" if old else "Install it, or put its folder on PYTHONPATH"
            message = f"The bundle {path} needs code that cannot be imported: {error}. {fix}."
            raise ImportError(message, name=error.name) from error
        except Exception as error:
            raise DataError(
                f"The bundle {path} cannot be loaded ({type(error).__name__}: {error}). It is damaged, or was exported "
                f"with code or libraries that differ from these. It was written by {_writers(manifest)}."
            ) from error

    def predict(
        self, data: Any, keys: Keys = None, keep: Keys = (), batch_size: int | None = None, *, stream: bool = False
    ) -> Any:
        """Predict as the Estimator did. See `Estimator.predict`."""
        return self._predictor.predict(data, keys, keep, batch_size, stream)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{key}: {spec['dtype']}{spec['shape']}" for key, spec in self.inputs.items())
        return f"Bundle({self.path!r}, {self.framework}, {inputs} -> {', '.join(self.keys)})"

    def _restore(self, contents: Contents, backend: Any, trust_code: bool) -> None:
        """Make the models and the ops."""
        manifest, phase = upgraded(contents.manifest), Phase(*contents.manifest["phase"])
        self.inputs, self.keys, self.class_names = manifest["inputs"], manifest["keys"], manifest["class_names"]
        decoder = Decoder(phase, contents.arrays, contents.files, trust_code, int(manifest["format_version"]))
        for number, description in enumerate(manifest["models"]):
            folder = f"models/{number}/"
            files = {
                name.removeprefix(folder): data for name, data in contents.files.items() if name.startswith(folder)
            }
            model = backend.restore(description, files, decoder.reference)
            precision = description["precision"] or False
            decoder.models.append(build(lambda made=model: made, None, None, description["name"], precision))  # type: ignore[misc]
            handle_of(model).record.model_fn = None  # It would keep the model alive for as long as the process.
        stages: dict[str, Any] = {stage: tuple(map(decoder.node, manifest[stage])) for stage in STAGES}
        recipe = Recipe(
            phase,
            manifest["seed"],
            manifest["batch_size"],
            batch=decoder.node(manifest["batch"]),
            slicers=tuple(decoder.decode(manifest["slicers"])),
            **stages,
        )
        ops, pops = [node.op for node in recipe.nodes], [node.op for node in recipe.pops]
        device = get_framework(self.framework).device
        network = Network(ops, pops, recipe.slicers, framework=self.framework, device=device)
        recipe = replace(recipe, keys=tuple(self.keys), inputs=tuple(self.inputs))
        self.reads_volumes = bool(volume_readers(recipe))
        readings = {key: Reading(**fields) for key, fields in decoder.decode(manifest["readings"]).items()}
        self._predictor = Predictor(
            recipe,
            network,
            lambda: manifest["inputs"],
            self.class_names,
            readings=readings,
            pads=manifest["pads"],
            vetted=True,
        )
        self._predictor.build()
        decoder.restore_attributes()
        self._parts, self._models = decoder.parts, decoder.models
        self._test, self._tolerance = decoder.decode(manifest["self_test"]), tolerance_of(manifest, 1e-2)

    def _self_test(self) -> str | None:
        """What the self-test finds wrong, if anything."""
        try:
            with host_rng_kept(), get_framework(self.framework).without_tf32():
                return selftest.run(replace(self._predictor, eager=True), self._test, self._tolerance)
        except Exception as error:
            error.add_note(f"Raised in the self-test of the bundle {self.path}.")
            raise
