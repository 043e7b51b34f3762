"""Runs a small TensorFlow step on copies of the variables' values."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fitprobe.adapters.step_estimator import Inputs


def prepare_gradient_step(
    compute_loss: Callable[..., Any],
    trainable: list[Any],
    non_trainable: list[Any],
    inputs: Inputs,
    *,
    is_compiled: bool,
) -> Callable[[], object]:
    @tf.function(jit_compile=is_compiled, autograph=True)  # type: ignore[untyped-decorator]
    def compute_gradients(batch: list[Any]) -> Any:
        weights = [tf.convert_to_tensor(weight) for weight in trainable]
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = compute_loss(weights, [tf.convert_to_tensor(weight) for weight in non_trainable], batch)
        return tape.gradient(loss, weights)

    return lambda: compute_gradients([tf.zeros(shape, dtype) for shape, dtype in inputs])


def measure_pool_peak(device: str, function: Callable[[], object]) -> int | None:
    """Return the peak of the device's allocator during `function`, or None if it has none. This resets the peak."""
    try:
        tf.config.experimental.reset_memory_stats(device)
    except ValueError:
        return None
    initial_bytes = tf.config.experimental.get_memory_info(device)["current"]
    function()
    return int(tf.config.experimental.get_memory_info(device)["peak"] - initial_bytes)
