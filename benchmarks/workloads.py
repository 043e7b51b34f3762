"""The training jobs. Each has the same number of epochs; `size` is the work in one epoch.

Frameworks are imported inside the functions, so that the process that only schedules jobs never loads them.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

EPOCHS = 10
BATCH_SIZE = 32
FEATURE_COUNT = 16
LEAKED_BYTES_PER_EPOCH = 20_000_000
LEAKED_RECORDS_PER_EPOCH = 40_000
STATIC_OBJECT_COUNT = 10_000_000
STATIC_RECORDS: list[object] = []
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's parameters of `mallopt`

Hook = Callable[[], object]


@dataclass(frozen=True)
class Job:
    model: object  # None when the job builds its own
    run: Callable[[Hook], None]  # calls the hook after each epoch


@dataclass(frozen=True)
class Workload:
    prepare: Callable[[int], Job]  # takes the size; not timed
    description: str
    unit: str  # what the size counts
    has_leak: bool = False
    framework: str = "tensorflow"
    max_overhead: float = 0.02  # the target for a healthy job of a minute


def _generate_data(batch_count: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    x = np.random.default_rng(0).random((batch_count * BATCH_SIZE, FEATURE_COUNT), dtype=np.float32)
    return x, x.mean(axis=1)


def _build_dense_model(width: int = 64, eager: bool = False) -> Any:
    import keras

    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((FEATURE_COUNT,)), *hidden, keras.layers.Dense(1)])
    model.compile("adam", "mse", run_eagerly=eager)
    return model


def _build_fit_job(model: Any, *data: object, **fit_options: object) -> Job:
    import keras

    def run(after_epoch: Hook) -> None:
        callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: after_epoch())
        model.fit(*data, epochs=EPOCHS, verbose=0, callbacks=[callback], **fit_options)

    return Job(model, run)


def _build_loop_job(model: object, run_iteration: Hook, size: int) -> Job:
    """Return a job that runs `size` iterations per epoch. A hook per iteration would penalize heap-scanning tools."""

    def run(after_epoch: Hook) -> None:
        for _ in range(EPOCHS):
            for _ in range(size):
                run_iteration()
            after_epoch()

    return Job(model, run)


def _prepare_dense(size: int, eager: bool = False) -> Job:
    return _build_fit_job(_build_dense_model(eager=eager), *_generate_data(size), batch_size=BATCH_SIZE)


def _prepare_convolutional(size: int) -> Job:
    import keras
    import tensorflow as tf

    model = keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(64, 3, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    rng = np.random.default_rng(0)
    images, labels = rng.random((256, 32, 32, 3), dtype=np.float32), rng.integers(10, size=256)
    batches = tf.data.Dataset.from_tensor_slices((images, labels)).repeat().batch(BATCH_SIZE)
    return _build_fit_job(model, batches, steps_per_epoch=size, shuffle=False)


def _prepare_workers(size: int) -> Job:
    from benchmarks.loader import Spectra

    return _build_fit_job(_build_dense_model(), Spectra(size, (BATCH_SIZE, FEATURE_COUNT)))


def _prepare_sweep(size: int) -> Job:
    import keras

    x, y = _generate_data(8)

    def run_trial() -> None:
        keras.backend.clear_session()
        _build_dense_model(width=128).fit(x, y, batch_size=BATCH_SIZE, epochs=2, verbose=0)

    return _build_loop_job(None, run_trial, size)


def _prepare_calls(size: int) -> Job:
    model, (x, y) = _build_dense_model(), _generate_data(1)

    def predict_and_fit() -> None:
        model.predict(x, batch_size=BATCH_SIZE, verbose=0)
        model.fit(x, y, batch_size=BATCH_SIZE, verbose=0)

    return _build_loop_job(model, predict_and_fit, size)


def _prepare_torch(size: int, *, sequence_length: int = 1, batch_count: int = 50) -> Job:
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(FEATURE_COUNT, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.Adam(model.parameters())
    data = map(torch.from_numpy, _generate_data(batch_count * sequence_length))
    sequences = (tensor.unflatten(0, (-1, sequence_length)).squeeze(1) for tensor in data)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*sequences), BATCH_SIZE)

    def train_epoch() -> None:
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x)[..., 0], y).backward()
            optimizer.step()

    return _build_loop_job(model, train_epoch, size)


def _prepare_torch_sequences(size: int) -> Job:
    """Fix malloc's thresholds. Otherwise the heap's layout decides if each step trims it, which doubles the time."""
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
    return _prepare_torch(size, sequence_length=750, batch_count=10)


def _prepare_jax(size: int) -> Job:
    import jax

    (x, y), weights = _generate_data(8), [jax.numpy.full(shape, 0.01) for shape in ((FEATURE_COUNT, 256), 256)]

    @jax.jit
    def update_weights(weights: Any) -> Any:
        gradients = jax.grad(lambda weights: ((jax.nn.relu(x @ weights[0]) @ weights[1] - y) ** 2).mean())(weights)
        return [weight - 0.01 * gradient for weight, gradient in zip(weights, gradients, strict=True)]

    def train_batches() -> None:
        for _ in range(50):
            weights[:] = jax.block_until_ready(update_weights(weights))

    return _build_loop_job(None, train_batches, size)


def _prepare_marks(size: int) -> Job:
    import fitprobe

    text = b"ab" * 80_000

    def run_step() -> None:
        text.count(b"ba")  # allocates nothing; a loop of small allocations varies by 7% with the heap's layout
        fitprobe.mark("step")

    return _build_loop_job(None, run_step, size)


def _prepare_large_heap(allocate: Hook, size: int) -> Job:
    STATIC_RECORDS[:] = ({"row": [number + 0.5], "name": str(number)} for number in range(STATIC_OBJECT_COUNT // 4))
    return _prepare_leaking(allocate, size)


def _prepare_leaking(allocate: Hook, size: int) -> Job:
    healthy_job = _prepare_dense(size)
    retained = []

    def run(after_epoch: Hook) -> None:
        def leak_memory() -> None:
            retained.append(allocate())
            after_epoch()

        healthy_job.run(leak_memory)

    return Job(healthy_job.model, run)


def _allocate_array() -> object:
    return np.ones(LEAKED_BYTES_PER_EPOCH, np.uint8)


def _allocate_records() -> object:
    return [{"row": row, "losses": [row / 2, row / 3]} for row in range(LEAKED_RECORDS_PER_EPOCH)]


def _allocate_native_block() -> object:
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    return ctypes.memset(malloc(LEAKED_BYTES_PER_EPOCH), 1, LEAKED_BYTES_PER_EPOCH)


def _build_leaking_workload(allocate: Hook, leak_description: str) -> Workload:
    return Workload(
        partial(_prepare_leaking, allocate),
        f"The dense model, leaking {leak_description} an epoch",
        "batches",
        has_leak=True,
    )


WORKLOADS = {
    "dense": Workload(_prepare_dense, "A small dense model with many fast batches", "batches"),
    "convolutional": Workload(_prepare_convolutional, "A convolutional model fed by `tf.data`", "batches"),
    "eager": Workload(partial(_prepare_dense, eager=True), "The dense model under `run_eagerly`", "batches"),
    "workers": Workload(_prepare_workers, "A `PyDataset` with two worker processes", "batches"),
    "sweep": Workload(_prepare_sweep, "A sweep of short fits, each of a new model", "models"),
    "calls": Workload(_prepare_calls, "One-batch `predict` and `fit` calls in turn", "pairs of calls"),
    "torch": Workload(_prepare_torch, "A small PyTorch model fed by a `DataLoader`", "passes", framework="torch"),
    "torch-sequences": Workload(
        _prepare_torch_sequences,
        "The same on sequences, with activations of 25 MB",
        "passes",
        framework="torch",
    ),
    "jax": Workload(_prepare_jax, "A small jitted JAX step", "runs of 50 steps", framework="jax"),
    "marks": Workload(
        _prepare_marks, "`mark()` after steps of about 0.2 ms", "steps", framework="numpy", max_overhead=0.01
    ),
    "large-heap": Workload(
        partial(_prepare_large_heap, _allocate_array),
        f"The leak of arrays, beside {STATIC_OBJECT_COUNT:,} static objects",
        "batches",
        has_leak=True,
    ),
    "large-heap-natively": Workload(
        partial(_prepare_large_heap, _allocate_native_block),
        f"The leak from `malloc`, beside {STATIC_OBJECT_COUNT:,} static objects",
        "batches",
        has_leak=True,
    ),
    "leaking": _build_leaking_workload(_allocate_array, f"an array of {LEAKED_BYTES_PER_EPOCH / 1e6:.0f} MB"),
    "leaking-objects": _build_leaking_workload(
        _allocate_records, f"{LEAKED_RECORDS_PER_EPOCH:,} records of five objects"
    ),
    "leaking-natively": _build_leaking_workload(
        _allocate_native_block, f"{LEAKED_BYTES_PER_EPOCH / 1e6:.0f} MB from `malloc`"
    ),
}
