"""What the engine does only on several workers, so that they give the result of one."""
