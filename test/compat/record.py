"""Record what the scripts give under FastEstimator 1.7, for test_scripts.py to compare with.

In an environment with fastestimator 1.7.0, TensorFlow 2.15.1, torch 2.3.1 and setuptools below 81:

    python test/compat/record.py test/compat/fastestimator_1.7.json
"""

import importlib
import json
import sys
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")
NAMES = sorted(path.stem for path in SCRIPTS.glob("*.py") if path.stem != "fixed")
_ABOUT_THE_MACHINE = ("sec", "num_device", "logging_interval")


def history_of(script):
    """Each value that the script's run logs, as {"mode/key": {step: value}}."""
    estimator = script.get_estimator()
    summary = estimator.fit("run")
    if "test" in estimator.pipeline.get_modes():
        summary = estimator.test("run")
    return {
        f"{mode}/{key}": {str(step): float(value) for step, value in values.items()}
        for mode, keys in sorted(summary.history.items())
        for key, values in sorted(keys.items())
        if not any(word in key for word in _ABOUT_THE_MACHINE)
    }


if __name__ == "__main__":
    sys.path.insert(0, str(SCRIPTS))
    runs = {name: history_of(importlib.import_module(name)) for name in NAMES}
    lines = [
        f' "{name}": {{\n' + ",\n".join(f'  "{key}": {json.dumps(values)}' for key, values in run.items()) + "\n }"
        for name, run in runs.items()
    ]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
