"""Trains on a longer input in each step, and retains nothing."""

import torch

import fitprobe


def train_model():
    model = torch.nn.Linear(1000, 1)
    for step in range(20):
        inputs = torch.ones(10_000 + 500 * step, 1000)  # the line to change
        model(inputs).sum().backward()


with fitprobe.trace():
    train_model()
