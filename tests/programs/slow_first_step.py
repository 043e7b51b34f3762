"""A healthy PyTorch job whose first forward pass lasts long enough for the timer to sample its native workspace."""

import ctypes
import time

import torch

import fitprobe

BLOCK_BYTES = 40_000_000
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


class Network(torch.nn.Linear):
    def forward(self, inputs, delay_seconds):
        workspace = []
        for _ in range(6):
            workspace.append(ctypes.c_void_p(libc.malloc(BLOCK_BYTES)))
            ctypes.memset(workspace[-1], 1, BLOCK_BYTES)
            time.sleep(delay_seconds)
        for block in workspace:
            libc.free(block)
        return super().forward(inputs)


model = Network(4, 1)
with fitprobe.trace(model, print_report=False):
    for step in range(8):
        model(torch.ones(4), 0 if step else 0.15).backward()
