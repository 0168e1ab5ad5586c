"""Resolve ops to the immutable, checked plan of one phase."""
