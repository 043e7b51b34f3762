"""Fits from a generator, loader threads and forked workers, with a snapshot at each boundary.

Usage: keras_loaders.py EPOCH_COUNT
"""

import faulthandler
import multiprocessing
import os
import sys
import threading
import time

import numpy as np
import tensorflow as tf
from process_state import print_results
from small_keras_model import build_model, keras, x, y

import fitprobe

PARENT_PID = os.getpid()


def load_batch(index):
    """Build a tuple and resize an array, both of which fail if a snapshot holds a reference to them."""
    rows = tuple(time.sleep(0.001) or x[row_index] for row_index in range(16))
    batch = np.zeros(1, "float32")
    time.sleep(0.001)
    # From Python 3.14 numpy requires a borrowed reference: a local variable that an earlier line has assigned.
    batch.resize((16, 16))
    batch[:] = rows
    if os.getpid() != PARENT_PID:
        fitprobe.mark("child")
    return batch, y[:16]


class BatchSequence(keras.utils.Sequence):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return load_batch(index)


def build_infinite_dataset():
    def apply_numpy_function(features, labels):
        return tf.ensure_shape(tf.numpy_function(np.abs, [features], features.dtype), features.shape), labels

    signature = tf.TensorSpec((16, 16)), tf.TensorSpec((16, 1))
    dataset = tf.data.Dataset.from_generator(lambda: map(load_batch, range(10**9)), output_signature=signature)
    return dataset.map(apply_numpy_function, num_parallel_calls=2).prefetch(2)


def consume_dataset(dataset, stop_event):
    while not stop_event.is_set():
        for _ in dataset.take(50):
            pass


def fit_model(model, dataset, loader, epoch_count):
    if loader == "generator":
        return model.fit(dataset, steps_per_epoch=8, epochs=epoch_count, verbose=0)
    options = {"workers": 2, "use_multiprocessing": loader == "processes"}
    if hasattr(keras.utils, "PyDataset"):
        return model.fit(BatchSequence(**options), epochs=epoch_count, verbose=0)
    return model.fit(BatchSequence(), epochs=epoch_count, verbose=0, **options)


def main():
    faulthandler.enable()
    multiprocessing.set_start_method("fork")
    load_batch(0)  # an error here is not caused by tracing
    errors, epoch_counts, stop_event = [], {}, threading.Event()
    threading.excepthook = sys.unraisablehook = lambda failure: errors.append(repr(failure.exc_value))
    model, dataset = build_model(), build_infinite_dataset()
    with fitprobe.trace(model, snapshot_every=1) as session:
        # The loaders of a fit are idle between epochs, when the snapshots are taken.
        (consumer := threading.Thread(target=consume_dataset, args=[dataset, stop_event], daemon=True)).start()
        for loader in ("generator", "threads", "processes"):
            epoch_counts[loader] = len(fit_model(model, dataset, loader, int(sys.argv[1])).history["loss"])
            fitprobe.why(model)  # traverses the full heap
        stop_event.set()
        consumer.join()
    print_results(errors=errors, epoch_counts=epoch_counts, report=session.report)


if __name__ == "__main__":
    main()
