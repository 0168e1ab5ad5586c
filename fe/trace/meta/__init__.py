"""Decorators for traces."""

from fe.trace.meta._per_ds import per_ds

__all__ = ["per_ds"]
