"""Checks each Keras name and undocumented attribute that the adapters use, on the backend in KERAS_BACKEND."""

import os

from private_api_checks import print_results

BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")
PHASES = ("train", "test", "predict")

if BACKEND == "tensorflow":
    import tensorflow as tf

    keras, variable_checks = tf.keras, []
elif BACKEND == "jax":
    import jax
    import keras
    from jax._src import array

    variable_checks = [lambda: type(vars(keras.Variable(jax.numpy.ones(3)))["_value"]) is array.ArrayImpl]
else:
    import keras
    import torch

    variable_checks = [lambda: isinstance(keras.Variable(torch.ones(3)).value, torch.nn.Parameter)]

print_results(
    lambda: all(hasattr(keras.Model, f"{phase}_on_batch") for phase in PHASES),
    lambda: all(hasattr(keras.callbacks.CallbackList, f"on_{phase}_batch_end") for phase in PHASES),
    lambda: keras.callbacks.CallbackList(model=keras.Sequential(name="example")).model.name == "example",
    lambda: keras.callbacks.CallbackList(epochs=3).params["epochs"] == 3,
    *variable_checks,
)
