"""PyTorch models whose peak is sized, and each tool's way to size it. Every function runs in a process of its own."""

import resource
import time
from pathlib import Path

LIMIT_BYTES = 1_200_000_000
# The shape of one sample, its dtype, and the batch size that is measured and estimated.
MODELS = {
    "convolution": ((3, 96, 96), "float32", 64),
    "attention": ((128,), "int64", 64),
    "recurrent": ((100, 64), "float32", 192),
}


def build_model(name):
    import torch
    from torch import nn

    class Pool(nn.Module):
        def forward(self, sequence):
            return (sequence[0] if isinstance(sequence, tuple) else sequence).mean(1)

    layers = {
        "convolution": lambda: [
            *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)),
            *(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
        ],
        "attention": lambda: [
            nn.Embedding(5000, 128),
            *(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)),
            *(Pool(), nn.Linear(128, 10)),
        ],
        "recurrent": lambda: [nn.LSTM(64, 256, 2, batch_first=True), Pool(), nn.Linear(256, 10)],
    }[name]()
    model = nn.Sequential(*layers)
    return model, torch.optim.Adam(model.parameters())


def compute_loss(model, name, batch_size):
    import torch

    shape, dtype, _ = MODELS[name]
    outputs = model(torch.ones(batch_size, *shape, dtype=getattr(torch, dtype)))
    return torch.nn.functional.cross_entropy(outputs, torch.zeros(batch_size, dtype=torch.long))


def train_model(model, optimizer, name, batch_size, step_count=3):
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss(model, name, batch_size).backward()
        optimizer.step()


def read_status_bytes(key):
    return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) * 1024


def measure_peak(name: str, batch_size: int) -> int:
    train_model(*build_model(name), name, batch_size, 2)
    return read_status_bytes("VmHWM") - read_status_bytes("RssFile")


def estimate_with_fitprobe(name: str) -> tuple[int, float]:
    import fitprobe

    (model, optimizer), (shape, dtype, batch_size) = build_model(name), MODELS[name]
    start_time = time.perf_counter()
    peak = fitprobe.estimate_peak_memory(model, batch_size, input_shape=shape, input_dtype=dtype, optimizer=optimizer)
    return peak["bytes"], time.perf_counter() - start_time


def estimate_with_mem_tracker(name: str) -> tuple[int, float]:
    """It runs the real step, and counts only tensors; the process's other memory is added."""
    model, optimizer = build_model(name)
    start_time = time.perf_counter()
    from torch.distributed._tools.mem_tracker import MemTracker

    other_bytes = read_status_bytes("RssAnon") - sum(weight.nbytes for weight in model.parameters())
    tracker = MemTracker()
    tracker.track_external(model, optimizer)
    with tracker:
        for _ in range(2):
            train_model(model, optimizer, name, MODELS[name][2], 1)
            tracker.reset_mod_stats()
    tensor_bytes = sum(sizes["Total"] for sizes in tracker.get_tracker_snapshot("peak").values())
    return other_bytes + tensor_bytes, time.perf_counter() - start_time


def find_with_fitprobe(name: str) -> tuple[int, float]:
    import fitprobe

    (model, optimizer), (shape, dtype, _) = build_model(name), MODELS[name]
    start_time = time.perf_counter()
    size = fitprobe.find_max_batch_size(model, LIMIT_BYTES, input_shape=shape, input_dtype=dtype, optimizer=optimizer)
    return size, time.perf_counter() - start_time


def find_with_trace(name: str) -> tuple[int, float]:
    import fitprobe
    from fitprobe.diagnosis import diagnose_trace
    from fitprobe.tracefile.reader import read_trace

    model, optimizer = build_model(name)
    start_time = time.perf_counter()
    with fitprobe.trace(print_report=False) as session:
        train_model(model, optimizer, name, MODELS[name][2] // 2)
    size = diagnose_trace(read_trace(session.path), LIMIT_BYTES).peaks[0].max_batch_size
    return size, time.perf_counter() - start_time


def find_with_lightning(name: str) -> tuple[int, float]:
    """It needs an error to stop at, so `RLIMIT_DATA` leaves it what the limit leaves the untraced job."""
    model, optimizer = build_model(name)
    headroom_bytes = LIMIT_BYTES - read_status_bytes("RssAnon")
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.batch_size = model, 2

        def training_step(self, batch):
            return compute_loss(self.model, name, len(batch))

        def configure_optimizers(self):
            return optimizer

        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(100_000), self.batch_size)

    train_model(model, optimizer, name, 2, 1)  # starts the threads, whose stacks count against the limit
    resource.setrlimit(resource.RLIMIT_DATA, (read_status_bytes("VmData") + headroom_bytes,) * 2)
    start_time = time.perf_counter()
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    size = lightning.pytorch.tuner.Tuner(trainer).scale_batch_size(Module(), mode="binsearch")
    return size, time.perf_counter() - start_time
