"""What the Estimator's loop is built from: the order of traces, the checks before step 1, and fe's own traces."""
