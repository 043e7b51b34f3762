"""Trains a compiled model, and prints what the compiler did. Usage: compiled_torch_training.py (traced|untraced)"""

import contextlib
import json
import sys
import warnings

import torch

import fitprobe

graph_sizes = []


def record_graph(graph_module, example_inputs):
    graph_sizes.append(len(graph_module.graph.nodes))
    return graph_module


class BreakGraph(torch.nn.Module):
    def forward(self, inputs):
        with contextlib.suppress(ValueError):
            torch._dynamo.graph_break()
            int("no number")
        return inputs


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return 2 * inputs

    @staticmethod
    def backward(context, gradient):
        return gradient + gradient.abs() * gradient.sign()


def train_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    compute_loss = torch.compile(lambda inputs: model(inputs).sum(), backend=record_graph, fullgraph=True)
    broken_model = torch.compile(torch.nn.Sequential(BreakGraph(), model), backend=record_graph)
    update_weights = torch.compile(optimizer.step, backend=record_graph)
    for _ in range(4):
        (compute_loss(torch.ones(4, 8)) + broken_model(torch.ones(4, 8)).sum()).backward()
        update_weights()
    # The compiler also traces the Python functions that a backward pass calls within a compiled function.
    run_backward = torch.compile(lambda loss: loss.backward(), backend=record_graph)
    for _ in range(2):
        torch.compiler.reset()
        run_backward(Double.apply(model(torch.ones(4, 8))).sum())
    return model[0].weight.tolist()


with (
    warnings.catch_warnings(record=True) as caught,
    fitprobe.trace() if sys.argv[1] == "traced" else contextlib.nullcontext(),
):
    weights = train_model()
print("RESULTS", json.dumps([weights, graph_sizes, [str(warning.message) for warning in caught]]))
