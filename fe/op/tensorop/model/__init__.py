"""Ops that run and update models."""

from fe.op.tensorop.model.causal_lm import CausalLM
from fe.op.tensorop.model.model import ModelOp
from fe.op.tensorop.model.update import UpdateOp

__all__ = ["CausalLM", "ModelOp", "UpdateOp"]
