"""The state of a run: taking it, storing it, and going back to it."""
