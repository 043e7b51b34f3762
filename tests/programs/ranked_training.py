"""A job for torchrun. With `MODE=leak`, rank 1 retains a tensor at each step."""

import os

import torch
from torch import distributed

distributed.init_process_group("gloo")
weight, outputs = torch.ones(1, requires_grad=True), []
loader = torch.utils.data.DataLoader(torch.ones(3))
for _ in range(8):
    for batch in loader:
        (weight * batch).sum().backward()
        distributed.all_reduce(weight.grad)
        if os.environ["MODE"] == "leak" and distributed.get_rank() == 1:
            outputs.append(torch.ones(1_000_000))  # the line to change
distributed.destroy_process_group()
