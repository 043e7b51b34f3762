"""A pipeline caches the output of an infinite simulator.

No example is read twice, so the cache only grows, by 16 MB an epoch. Remove `cache()`.
"""

import keras
import tensorflow as tf

import fitprobe


def simulate_waveform(seed):
    waveform = tf.random.stateless_normal((12_500,), seed=[seed, 0])
    return waveform, tf.math.reduce_std(waveform)


def main():
    model = keras.Sequential([keras.Input((12_500,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    with fitprobe.trace(model):
        waveforms = tf.data.Dataset.counter().map(simulate_waveform)
        waveforms = waveforms.cache()  # the line to change
        model.fit(waveforms.batch(16).prefetch(1), steps_per_epoch=20, epochs=10, shuffle=False, verbose=0)


if __name__ == "__main__":
    main()
