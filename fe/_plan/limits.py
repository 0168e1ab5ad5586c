"""What a plan may not hold when it is compiled, sharded, or run on the replicas of a `tf.distribute` strategy."""

from fe._collective import Group
from fe._core.errors import GraphError
from fe._core.part import is_ours, made_at
from fe._plan.network import NetworkPlan
from fe._plan.node import Node, flatten
from fe._plan.sequence import changes_weights
from fe.backend._dispatch import handle_of
from fe.backend._framework import Framework


def check_limits(plan: NetworkPlan, framework: Framework, group: Group, compiled: bool) -> None:
    """Raise a GraphError for the first op that cannot run in this way."""
    xla = compiled and framework.compiles_steps
    if xla and group.replicas > 1:
        raise GraphError("XLA cannot compile the all-reduce between replicas or workers. Leave out compile=True.")
    by_model = compiled and not xla and (group.replicas > 1 or not framework.captures_steps)
    for node in flatten(plan.nodes):
        if xla and node.spec.flow.asks and not node.spec.flow.capped:
            raise _refusal(node, "needs max_iter under compile=True, as XLA must know the most passes. Give it one")
        if by_model and node.spec.differentiates_twice and plan.sequence.updates:
            raise _refusal(node, "keeps gradients of gradients, which torch.compile lacks. Leave out compile=True")
        if group.replicas > group.size and _decides(node) and any(map(changes_weights, flatten(node.body))):
            raise _refusal(
                node,
                "holds an UpdateOp, but a tf.distribute strategy cannot update weights in a loop or branch that is "
                "decided during the step. Use Repeat with a count, or fe.distribute.Ray",
            )


def check_sharding(plan: NetworkPlan, compiled: bool) -> None:
    """Likewise for a plan with a sharded model, whose whole weights exist only during its own passes."""
    sharded = {
        id(model) for model in plan.sequence.models if getattr(handle_of(model).record.placement, "is_sharded", 0)
    }
    if sharded and compiled:
        raise GraphError("A sharded model cannot be compiled by the Network. Leave out compile=True, or the sharding.")
    for node in (node for node in flatten(plan.nodes) if not node.body) if sharded else ():
        if node.op.needs_gradients and not node.spec.update:
            raise _refusal(node, "takes gradients itself, which sharded models do not allow. Train without sharding")
        if sharded.isdisjoint(map(id, node.op.get_fe_models())):
            continue
        if node.spec.is_loss and is_ours(type(node.op)):
            raise _refusal(node, "reads the weights of a sharded model. Use the optimizer's weight_decay in its place")
        if node in plan.sequence.overwrites and not getattr(node.op, "defer", False):
            raise _refusal(node, "changes a sharded model before the step's last gradient is taken. Give it defer=True")


def _decides(node: Node) -> bool:
    flow = node.spec.flow
    return bool(node.body) and (flow.may_skip or flow.picks_one or flow.asks)


def _refusal(node: Node, reason: str) -> GraphError:
    return GraphError(f"{node.label} {reason}.\n{made_at(node.op)}")
