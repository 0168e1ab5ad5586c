import subprocess
import sys
from pathlib import Path


def test_mirrored_strategy_on_two_logical_cpus():
    cases = Path(__file__).with_name("mirrored_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
