"""The parts of `fe.distribute` that use torch."""
