"""One worker of a MultiWorkerMirroredStrategy job, selected by TF_CONFIG. Worker 1 leaks 8 MB an epoch."""

import keras
import numpy as np
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
x, y = np.ones((32, 4), "float32"), np.ones((32, 1), "float32")
with strategy.scope():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    if hasattr(model, "_symbolic_build"):
        # Works around two failures of Keras 3's `fit` under this strategy, which also occur without fitprobe.
        model._symbolic_build(data_batch=(x, y))
        model._maybe_symbolic_build = lambda **_: None
        train_step = model.train_step
        model.train_step = lambda batch: {name: value[None] for name, value in train_step(batch).items()}

summaries = []


def store_summary(epoch, logs):
    if strategy.cluster_resolver.task_id == 1:
        summaries.append(np.ones(8_000_000, "uint8"))


batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(16)
model.fit(batches, epochs=6, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=store_summary)])
