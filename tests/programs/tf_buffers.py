"""Iterate over pipelines whose buffers have known element sizes. The comment on each stage names its case."""

import tensorflow as tf

import fitprobe

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
rows = tf.data.Dataset.range(640).map(lambda _: tf.zeros(1000))
images = tf.data.Dataset.range(4).map(lambda _: tf.zeros(500_000))
ragged = rows.map(lambda row: tf.ensure_shape(row[: tf.random.uniform([], 999, 1000, tf.int32)], [None]))

with fitprobe.trace(print_report=False):
    next(iter(images.prefetch(tf.data.AUTOTUNE)))  # autotuned
    next(iter(images.prefetch(2)))  # fixed
    next(iter(rows.batch(64).rebatch(6).shuffle(100)))  # rebatched
    next(iter(ragged.batch(64).unbatch().shuffle(500)))  # unbatched
    endless = rows.repeat().batch(8).cache()  # distributed
    next(iter(strategy.experimental_distribute_dataset(endless)))
