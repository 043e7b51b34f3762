"""Runs Keras scenarios in one process, since importing TensorFlow is slow. Each block writes the trace NAME.bin."""

import contextlib
import copy
import gc
import io
import os
import pickle
import random
import signal
import threading
import weakref
from types import FunctionType
from unittest import mock

import numpy as np
import tensorflow as tf
from process_state import list_state_changes, print_results, read_process_state
from small_keras_model import build_model, keras, x, y
from tensorflow.python.eager.polymorphic_function import transform

import fitprobe
from fitprobe.heap.introspection import get_module_name, get_namespace, get_type_name
from fitprobe.heap.retainers import RetainerTreeBuilder

results, block_results = {}, {}


class EpochEndCallback(keras.callbacks.Callback):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def on_epoch_end(self, epoch, logs=None):
        self.action(epoch)


class CustomFitModel(keras.Sequential):
    def fit(self, *arguments, **keywords):
        return "custom", super().fit(*arguments, **keywords)


def get_methods(cls):
    return {name: value for name, value in get_namespace(cls).items() if type(value) is FunctionType}


def read_framework_methods():
    classes = [obj for obj in gc.get_objects() if issubclass(type(obj), type)]
    return [(cls, get_methods(cls)) for cls in classes if get_module_name(cls).startswith(("keras", "tensorflow"))]


def list_framework_patches(initial_methods):
    """Return the methods added, replaced or removed since `initial_methods` was read, and the tracing callbacks."""
    patches = {
        f"{get_type_name(cls)}.{name}"
        for cls, methods in initial_methods
        for name, _ in methods.items() ^ get_methods(cls).items()
    }
    return sorted(patches) + ["CONCRETE_FUNCTION_CALLBACKS"] * len(transform.CONCRETE_FUNCTION_CALLBACKS)


@contextlib.contextmanager
def trace_block(name, model=None, **options):
    initial_state, initial_methods = read_process_state(), read_framework_methods()
    stderr, exception_name = io.StringIO(), None
    try:
        with contextlib.redirect_stderr(stderr), fitprobe.trace(model, path=f"{name}.bin", **options):
            patches = list_framework_patches(initial_methods)
            yield
    except (KeyboardInterrupt, ZeroDivisionError) as error:
        exception_name = type(error).__name__
    block_results[name] = {
        "exception": exception_name,
        "patches": patches,
        "changes": list_state_changes(initial_state) + list_framework_patches(initial_methods),
        "stderr": stderr.getvalue(),
    }


def fit_with_seed():
    """Return the weights and the next random values, and a weak reference to the model."""
    keras.utils.set_random_seed(7)
    model, leaked_arrays = build_model(keras.layers.Dropout(0.5)), []
    callback = EpochEndCallback(lambda _: leaked_arrays.append(np.ones(8_000_000, "uint8")))
    model.fit(x, y, batch_size=16, epochs=5, callbacks=[callback], verbose=0)
    random_values = [random.random(), np.random.random(), float(tf.random.uniform(()))]
    weights = [array.tobytes().hex() for array in model.get_weights()]
    return {"weights": weights, "random_values": random_values}, weakref.ref(model)


def create_temporary_objects():
    tensor, function = tf.ones(300_000), tf.function(lambda value: value + 1)
    dataset = tf.data.Dataset.from_tensor_slices(tensor).shuffle(300_000).cache()
    iterator = iter(dataset)
    graph = function.get_concrete_function(tensor).graph
    fitprobe.mark()
    return [weakref.ref(obj) for obj in (tensor, function, dataset, iterator, graph)]


def run_seeded_job():
    result, model_reference = fit_with_seed()
    references = [model_reference, *create_temporary_objects()]
    fitprobe.mark()
    is_alive = {"before_collection": [reference() is not None for reference in references]}
    gc.collect()
    is_alive["after_collection"] = [reference() is not None for reference in references]
    return result | {"is_alive": is_alive}


def compare_seeded_jobs():
    tf.config.experimental.enable_op_determinism()
    gc.disable()
    results["untraced"] = run_seeded_job()
    with trace_block("seeded", snapshot_every=2):
        results["traced"] = run_seeded_job()
    gc.enable()


def call_model_methods():
    with trace_block("calls"):
        model = build_model()
        model.fit(x, y, epochs=3, validation_data=(x, y), verbose=0)
        model.fit(x, y, epochs=2, verbose=0)
        model.evaluate(x, y, verbose=0)
        model.predict(x, verbose=0)
        for _ in range(2):
            model.train_on_batch(x, y)
            model.test_on_batch(x, y)
            model.predict_on_batch(x)
    return model


def copy_model(model):
    with trace_block("copies", model):
        model.save("model.keras")
        copies = {
            "load_model": keras.models.load_model("model.keras"),
            "pickle": pickle.loads(pickle.dumps(model)),
            "deepcopy": copy.deepcopy(model),
            "clone_model": keras.models.clone_model(model),
        }
        copies["clone_model"].set_weights(model.get_weights())
        is_equal = {name: np.array_equal(model_copy(x), model(x)) for name, model_copy in copies.items()}
        is_equal["tf.function"] = np.allclose(tf.function(lambda batch: model(batch))(x), model(x))
    results["is_output_equal"] = is_equal


def fit_subclass():
    with trace_block("subclass"):
        model = CustomFitModel([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        results["subclass_fit_result"] = model.fit(x, y, epochs=2, verbose=0)[0]
    return model


def fit_concurrently(*models):
    def fit_model(model):
        model.fit(x, y, epochs=3, verbose=0, callbacks=[EpochEndCallback(lambda _: barrier.wait(120))])

    barrier = threading.Barrier(len(models))
    threads = [threading.Thread(target=fit_model, args=[model]) for model in models]
    with trace_block("threads"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def send_sigint():
    os.kill(os.getpid(), signal.SIGINT)


def abort_fits(model):
    def build_groups_after_sigint(builder, build_groups=RetainerTreeBuilder.build_groups):
        patch.stop()
        send_sigint()
        return build_groups(builder)

    def fit_model(epoch_count, action):
        model.fit(x, y, epochs=epoch_count, callbacks=[EpochEndCallback(action)], verbose=0)

    patch = mock.patch.object(RetainerTreeBuilder, "build_groups", build_groups_after_sigint)
    with trace_block("exception"):
        fit_model(3, lambda epoch: 1 / (1 - epoch))
    with trace_block("sigint"):
        fit_model(1000, lambda epoch: epoch == 1 and send_sigint())
    with trace_block("sigint_in_snapshot", snapshot_every=1):
        fit_model(1000, lambda _: patch.start())


def main():
    compare_seeded_jobs()
    model = call_model_methods()
    copy_model(model)
    fit_concurrently(model, fit_subclass())
    abort_fits(model)
    print_results(**results, blocks=block_results)


if __name__ == "__main__":
    main()
