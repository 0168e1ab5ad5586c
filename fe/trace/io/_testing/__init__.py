"""The parts of TestReport."""
