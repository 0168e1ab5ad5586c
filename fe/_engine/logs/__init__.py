"""The traces that the engine adds to a run: mean losses, the history and the console."""
