"""A step that is compiled by hand on torch: the loss, its gradients, a finite check and Adam as one Inductor graph."""

import torch
from torch.func import functional_call, grad_and_value
from torch.fx.experimental.proxy_tensor import make_fx

from race.on_torch import keep_freed_memory, whole_batches
from race.session import Session
from race.torch_models import loss_of


def fit(session: Session) -> int:
    keep_freed_memory()
    model = session.make_model().to(memory_format=torch.channels_last)
    names, weights = zip(*((name, weight.detach()) for name, weight in model.named_parameters()), strict=True)
    count, size = torch.zeros(()), len(weights)
    state = [*weights, *map(torch.zeros_like, weights * 2)]

    def loss(weights: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return loss_of(session.workload, functional_call(model, dict(zip(names, weights, strict=True)), x), y)

    def step(x: torch.Tensor, y: torch.Tensor, count: torch.Tensor, *state: torch.Tensor) -> list[torch.Tensor]:
        gradients, value = grad_and_value(loss)(list(state[:size]), x, y)
        finite = sum(gradient.sum() for gradient in gradients).isfinite()
        count.add_(finite)
        for at, gradient in enumerate(gradients):
            weight, mean, square = state[at::size]
            mean.copy_(torch.where(finite, mean.lerp(gradient, 0.1), mean))
            square.copy_(torch.where(finite, square.lerp(gradient * gradient, 0.001), square))
            change = 1e-3 / (1 - 0.9**count) * mean / ((square / (1 - 0.999**count)).sqrt() + 1e-8)
            weight.sub_(torch.where(finite, change, 0))
        return [value]

    compiled = None
    for batches in whole_batches(session):
        for x, y in batches:
            if compiled is None:
                example = [tensor.clone() for tensor in (x, y, count, *state)]
                graph = make_fx(step, tracing_mode="fake")(*example)
                placeholders = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
                compiled = torch._inductor.compile(graph, placeholders, {"cpp_wrapper": True})
            compiled(x, y, count, *state)
            session.step_ended()
        session.epoch_ended()
    return int(count)
