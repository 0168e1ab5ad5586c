"""The files from which Hugging Face's `from_pretrained` loads a model or its adapter."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from fe._core.files import Location, atomic_path
from fe.backend._dispatch import backend_module, handle_of


def pretrained_names(model: Any) -> list[str]:
    """The files that `write_pretrained` writes. A model that has no such form is refused."""
    if not hasattr(model, "save_pretrained"):
        raise TypeError(
            f"save_pretrained=True is for a model of transformers or peft, but got a {type(model).__name__}. Let "
            "model_fn return that model itself, and not a module around it."
        )
    if adapters := list(getattr(model, "peft_config", ())):
        if adapters != ["default"]:
            raise ValueError(f"save_pretrained=True takes one adapter, named 'default', but the model has {adapters}.")
        if lost := backend_module("torch", "frozen").beside_adapter(handle_of(model)):
            names = f"{lost[0]}{f' and {len(lost) - 1} more' * (len(lost) > 1)}"
            raise ValueError(
                f"save_pretrained=True writes only the adapter, so from_pretrained would lack what is learnt in {names}"
                ". Name those layers in the adapter's modules_to_save, rather than thawing them."
                if model.get_parameter(lost[0]).requires_grad
                else f"save_pretrained=True writes only the adapter, but the base no longer has what model_fn built in "
                f"{names}, so from_pretrained would give another model. If a trace changes or trains those layers, "
                "name them in the adapter's modules_to_save. If a checkpoint or a weights file brought them, have "
                "model_fn build that base, or leave out save_pretrained."
            )
        return ["adapter_model.safetensors", "adapter_config.json"]
    return ["model.safetensors", "config.json", *["generation_config.json"] * model.can_generate()]


def write_pretrained(model: Any, folder: Location) -> None:
    """Write the model into `folder`, which may be a URI. Each file appears whole or not at all."""
    names = pretrained_names(model)
    with tempfile.TemporaryDirectory(prefix=".tmp-", dir=folder if isinstance(folder, Path) else None) as scratch:
        model.save_pretrained(scratch, **({} if hasattr(model, "peft_config") else {"max_shard_size": sys.maxsize}))
        for name in names:
            with atomic_path(folder / name) as temporary:  # safetensors' own file is for its owner alone.
                shutil.copyfile(Path(scratch, name), temporary)
