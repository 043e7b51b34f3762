"""Trains a PyTorch model. With the argument `leak`, it retains each loss, and with it the activations of its graph."""

import sys

import torch

import fitprobe

model = torch.nn.Sequential(torch.nn.Linear(64, 1000), torch.nn.Tanh(), torch.nn.Linear(1000, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
inputs = torch.ones(2000, 64)
validation_losses = []
with fitprobe.trace():
    for _ in range(16 if sys.argv[1] == "leak" else 100):  # free pages level off after about 20 steps
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        loss = model(inputs).square().mean()
        validation_losses.append(loss if sys.argv[1] == "leak" else loss.item())  # the line to change
        fitprobe.mark("round")
