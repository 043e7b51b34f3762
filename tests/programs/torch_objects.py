"""Prints the roles and the bytes by memory kind under each global of a PyTorch job."""

import gc
import json
import weakref
from unittest.mock import MagicMock

import torch
from torch import nn

from fitprobe.adapters.torch import TorchAdapter
from fitprobe.heap.snapshots import Snapshotter
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.user_code import UserCodeClassifier


def build_model():
    return nn.Sequential(nn.Sequential(nn.Linear(500, 500, bias=False), nn.ReLU()), nn.Flatten())


model = build_model()
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(1, 500)).sum().backward()
optimizer.step()
optimizer.history = [torch.ones(750_000)]
old_models = [build_model() for _ in range(3)]
csr, csc = torch.ones(500, 500).to_sparse_csr(), torch.ones(500, 500).to_sparse_csc()
bsr, bsc = torch.ones(500, 500).to_sparse_bsr(100), torch.ones(500, 500).to_sparse_bsc(100)
temporary_weight = nn.Parameter(torch.ones(3))
loss, weight_reference = temporary_weight.exp().sum(), weakref.ref(temporary_weight)

gc.disable()
registry = TypeRegistry()
TorchAdapter(MagicMock()).register_types(registry)
retainers = Snapshotter(UserCodeClassifier()).take_snapshot(registry, max_nodes=10**6).retainers
results = {root.edge.name: {"roles": root.roles, **root.kinds} for root in retainers if root.parent < 0}
del loss, temporary_weight
results["is_graph_freed"] = weight_reference() is None
print("RESULTS", json.dumps(results))
