"""The scenarios of table_scenarios.py, which share one Ray and one Spark."""

import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest
from isolation import run_offline

SCENARIOS = [
    "two_workers_match_one",
    "ray_dataset",
    "ray_tensors_keep_their_shape_and_order",
    "spark_dataframe",
    "spark_vectors_and_arrays",
    "spark_mistakes",
    "shutdown_stops_only_its_own_ray",
]
HAS_SPARK = importlib.util.find_spec("pyspark") and (shutil.which("java") or os.getenv("JAVA_HOME"))

pytestmark = pytest.mark.xdist_group("tables")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    pytest.importorskip("ray")
    folder = tmp_path_factory.mktemp("tables")
    names = [name for name in SCENARIOS if HAS_SPARK or not name.startswith("spark")]
    run_offline(Path(__file__).with_name("table_scenarios.py"), folder, *names, timeout=2400)
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(outcomes, name):
    judge(outcomes.get(name, {"skipped": "it needs pyspark and Java"}))


@pytest.mark.skipif(not HAS_SPARK, reason="it needs pyspark and Java")
def test_pandas_on_spark(tmp_path, monkeypatch):
    """It does not import with pandas 3.1, so FE_TEST_PANDAS may name a folder that holds an older pandas."""
    if older := os.getenv("FE_TEST_PANDAS"):
        monkeypatch.setenv("PYTHONPATH", older)
    run_offline(Path(__file__).with_name("table_scenarios.py"), tmp_path, "spark_pandas_api")
    judge(json.loads((tmp_path / "outcomes.json").read_text())["spark_pandas_api"])


def judge(outcome):
    if "failed" in outcome:
        pytest.fail(outcome["failed"], pytrace=False)
    if outcome["skipped"]:
        pytest.skip(outcome["skipped"])
