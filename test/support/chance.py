"""Make every draw in the tests' process repeatable, without giving fe a seed and without importing a framework."""

import random
import secrets
import sys
from importlib.machinery import PathFinder

import numpy as np

from fe._core.seeds import derive, set_host_seed, set_seed
from fe.backend._dispatch import loaded_frameworks

_entropy = random.Random(0)
"""Stands in for the system's entropy. Two unseeded Pipelines or generators differ, but do so alike on every run."""


def fix_chance(name):
    """Let all draws from here on follow from `name`."""
    seed = derive(name) % 2**31
    _entropy.seed(name)
    secrets.randbits = np.random.bit_generator.randbits = _entropy.getrandbits
    set_seed(None)
    set_host_seed(seed)
    for framework in loaded_frameworks():
        framework.reseed(seed)


class _SeedOnImport:
    """Seeds a framework that is first imported in the middle of a test."""

    def find_spec(self, name, path=None, target=None):
        if name not in ("torch", "tensorflow") or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_seed(module):
            execute(module)
            (module.manual_seed if name == "torch" else module.random.set_seed)(0)

        spec.loader.exec_module = execute_and_seed
        return spec


sys.meta_path.insert(0, _SeedOnImport())
