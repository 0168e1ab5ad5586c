"""The parts of `training.py` and `long_run.py`: workloads, runners, the turns that they take, and the report."""
