"""Keep the frozen base of a model with adapters out of its checkpoints, and put it back for a resume."""

import json
from collections.abc import Mapping
from typing import Any

from fe._core.errors import CheckpointError, warn
from fe._core.files import Location
from fe._state.codec import from_bytes, to_bytes
from fe._state.identity import Change
from fe._state.settings import digest
from fe._state.storage import Storage
from fe.backend._dispatch import backend_module
from fe.backend._handle import ModelHandle

Weights = dict[str, Any]
"""What `weights_state` gives. One that lacks its base has "base": the `digests` of what it lacks, and any `file`."""


class Bases:
    """Under a seed the script can always build a base again. Any other may be random, so is stored once.

    Args:
        directory: That of the checkpoints.
        models: By their names in a snapshot.
    """

    def __init__(self, directory: Location, models: Mapping[str, ModelHandle]) -> None:
        self._files, self._models = Storage(directory), models
        self._stored: dict[str, dict[str, Any]] = {}
        """By model, the base that is in a file."""

    def leave_out(self, name: str, weights: Weights) -> Weights:
        """The `weights` that model `name` has now, without those that are still as in its base."""
        handle = self._models[name]
        if handle.record.base is None:
            return weights
        base = self._stored.get(name) or {"digests": handle.record.base.digests, "file": None}
        same = backend_module("torch", "frozen").unchanged(handle.model, base["digests"])
        if not (same := {key: value for key, value in same.items() if key in weights["stored"]}):
            return weights
        base = {**base, "digests": {key: base["digests"][key] for key in same}}
        if not (base["file"] or handle.record.base.seeded):
            base["file"] = f"fe-base-{digest(json.dumps(base['digests']))[1:]}.safetensors"
            self._files.write(base["file"], to_bytes({base["digests"][key]: value for key, value in same.items()}))
            self._stored[name] = base
        kept = {key: value for key, value in weights["stored"].items() if key not in same}
        return {**weights, "stored": kept, "base": base}

    def put_back(self, name: str, weights: Any) -> list[Change]:
        """Make saved `weights` whole. Where only the script has a base, and it is another, that is a change."""
        if not (isinstance(weights, dict) and (base := weights.pop("base", None))):
            return []
        frozen, handle, digests = backend_module("torch", "frozen"), self._models[name], base["digests"]
        found, changes = frozen.unchanged(handle.model, digests), []
        other = [key for key in digests if key not in found]
        if other and base["file"]:
            found |= self._read(base["file"], {key: digests[key] for key in other})
            warn(
                f"The script builds model {handle.name!r} with other values for {frozen.some_of(other)} than the run "
                "began with. The saved ones are used. If they are drawn at random, call fe.enable_deterministic; to "
                "train on another base, give RestoreWizard a new directory."
            )
        elif other:
            own = {key: value for key, value in handle.model.state_dict().items() if key in other}
            now = frozen.digests_of(own).get(other[0], "unknown")
            changes.append(Change(f"{name}: {frozen.some_of(other)}", f"#{digests[other[0]][:12]}", f"#{now[:12]}"))
            found |= own
        if base["file"]:
            self._stored.setdefault(name, base)
        weights["stored"] = {**found, **weights["stored"]}
        return changes

    def _read(self, file: str, digests: Mapping[str, str]) -> dict[str, Any]:
        from safetensors import SafetensorError

        try:
            saved = from_bytes(self._files.read(file))
            found = {key: saved[value] for key, value in digests.items()}
        except (FileNotFoundError, SafetensorError, KeyError, ValueError):
            found = {}
        if backend_module("torch", "frozen").digests_of(found) != digests:
            raise CheckpointError(
                f"The script builds another frozen base than the run began with, and {self._files.path(file)}, which "
                "holds that one, is missing or damaged. Copy it back from a backup, or build the same base."
            )
        return found
