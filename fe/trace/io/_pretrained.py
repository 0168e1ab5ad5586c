"""The files from which Hugging Face's `from_pretrained` loads a model or its adapter."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from fe._core.files import Location, atomic_path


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
        return ["adapter_model.safetensors", "adapter_config.json"]
    return ["model.safetensors", "config.json", *["generation_config.json"] * model.can_generate()]


def write_pretrained(model: Any, folder: Location) -> None:
    """Write the model into `folder`, which may be a URI. Each file appears whole or not at all."""
    with tempfile.TemporaryDirectory(prefix=".tmp-", dir=folder if isinstance(folder, Path) else None) as scratch:
        model.save_pretrained(scratch, **({} if hasattr(model, "peft_config") else {"max_shard_size": sys.maxsize}))
        for name in pretrained_names(model):
            with atomic_path(folder / name) as temporary:  # safetensors' own file is for its owner alone.
                shutil.copyfile(Path(scratch, name), temporary)
