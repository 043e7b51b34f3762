"""Leaks on TensorFlow, each with its remedy. Usage: tensorflow_remedies.py CASE"""

import functools
import gc

import keras
import numpy as np
import tensorflow as tf
from remedy_runner import trace_case

MB = 10**6
TABLE = np.ones(MB // 2, "float32")


def build_model(width=1000, **options):
    model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(width)])
    model.compile("sgd", "mse", **options)
    return model


def fit_model(model):
    return model.fit(np.ones((4, 1000)), np.ones((4, model.output_shape[1])), verbose=0)


def store_tensors(is_fixed):
    outputs = []

    def run_round(index):
        output = tf.fill([2 * MB], float(index))
        outputs.append(float(tf.reduce_mean(output)) if is_fixed else output)  # the line to change

    return run_round


def store_tapes(is_fixed):
    weight, kept = tf.Variable(1.0), []

    def run_round(index):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_sum(tf.tanh(tf.fill([2 * MB], 1.0) * weight))
        kept.append(tape.gradient(loss, weight) if is_fixed else tape)  # the line to change

    return run_round


def store_histories(is_fixed):
    histories = []

    def run_round(index):
        history = fit_model(build_model(2000))
        histories.append(history.history if is_fixed else history)  # the line to change
        gc.collect()

    return run_round


def store_weights(is_fixed):
    model, copies = build_model(2000), []

    def run_round(index):
        fit_model(model)
        copy = model.save_weights(f"{index}.weights.h5") if is_fixed else model.get_weights()
        copies.append(copy)  # the line to change

    return run_round


def pass_python_numbers(is_fixed):
    compute = tf.function(lambda factor: tf.reduce_sum(TABLE * tf.convert_to_tensor(factor)))

    def run_round(index):
        compute(tf.constant(float(index)) if is_fixed else float(index))  # the line to change

    return run_round


def vary_shapes(is_fixed):
    signature = [tf.TensorSpec([None])] if is_fixed else None
    compute = tf.function(lambda row: tf.reduce_sum(TABLE * row[0]), input_signature=signature)

    def run_round(index):
        compute(tf.ones(index + 1))  # the line to change

    return run_round


def cache_after_repeat(is_fixed):
    dataset = tf.data.Dataset.range(4).map(lambda number: tf.fill([MB // 4], tf.cast(number, tf.float32)))
    endless = dataset.cache().repeat() if is_fixed else dataset.repeat().cache()  # the line to change
    iterator = iter(endless)
    return lambda index: [next(iterator).shape for _ in range(10)]


def call_py_function(is_fixed):
    call_python = tf.numpy_function if is_fixed else tf.py_function

    def run_round(index):
        with tf.GradientTape():
            call_python(np.negative, [tf.fill([MB], float(index))], tf.float32)  # the line to change

    return run_round


def build_generator_datasets(is_fixed):
    spec, tables = tf.TensorSpec([], tf.uint8), [None]
    reused = tf.data.Dataset.from_generator(lambda: iter(tables[0][:2]), output_signature=spec)

    def run_round(index):
        tables[0] = table = np.ones(8 * MB, "uint8")
        dataset = reused
        if not is_fixed:
            generate = functools.partial(iter, table[:2])
            dataset = tf.data.Dataset.from_generator(generate, output_signature=spec)  # the line to change
        list(dataset)

    return run_round


def fit_new_datasets(is_fixed):
    class Shard(keras.utils.PyDataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return self.rows[:4], self.rows[:4, :2]

    model, reused = build_model(2), Shard()

    def run_round(index):
        shard = reused if is_fixed else Shard()
        shard.rows = np.ones((2000, 1000), "float32")
        model.fit(shard, verbose=0)  # the line to change
        gc.collect()

    return run_round


def fit_new_models(is_fixed):
    reused = build_model(2000)

    def run_round(index):
        model = reused if is_fixed else build_model(2000)
        model.fit(np.ones((4, 1000)), np.ones((4, 2000)), verbose=0)  # the line to change
        gc.collect()

    return run_round


def fit_eagerly(is_fixed):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1000, "sigmoid")])
    model.compile("sgd", "binary_crossentropy", run_eagerly=not is_fixed)
    inputs, targets = np.ones((1000, 4), "float32"), np.ones((1000, 1000), "float32")

    def run_round(index):
        model.fit(inputs, targets, batch_size=250, verbose=0)  # the line to change

    return run_round


def register_custom_gradients(is_fixed):
    @tf.custom_gradient
    def clip_values(values):  # the line to change
        return tf.sign(values), lambda gradient: gradient * tf.tanh(values)

    def run_round(index):
        weights = tf.Variable(tf.ones(2 * MB))
        tf.function(lambda: tf.reduce_sum((tf.sign if is_fixed else clip_values)(weights + 1)))()  # the line to change
        gc.collect()

    return run_round


def draw_seeded_numbers(is_fixed):
    tf.random.set_seed(1)
    generator = tf.random.Generator.from_seed(1)

    def run_round(index):
        for _ in range(200):
            generator.normal([2]) if is_fixed else tf.random.normal([2])  # the line to change

    return run_round


def vary_op_attributes(is_fixed):
    def run_round(index):
        for number in range(300 * index, 300 * index + 300):
            tf.nn.leaky_relu([1.0], alpha=0.1 if is_fixed else number / 1e4)  # the line to change

    return run_round


def vary_xla_shapes(is_fixed):
    @tf.function(input_signature=[tf.TensorSpec([4, None])], jit_compile=not is_fixed)
    def normalize_rows(rows):
        for _ in range(8):
            rows = tf.nn.softmax(tf.transpose(tf.transpose(rows) @ rows @ tf.transpose(rows)))
        return rows

    def run_round(index):
        for length in range(5 * index, 5 * index + 5):
            normalize_rows(tf.ones([4, 2 + length]))  # the line to change

    return run_round


def extend_graph(is_fixed):
    with tf.Graph().as_default() as graph:
        placeholder = tf.compat.v1.placeholder(tf.float32)
        total = tf.reduce_sum(placeholder)
    session = tf.compat.v1.Session(graph=graph)

    def run_round(index):
        with graph.as_default():
            session.run(total if is_fixed else tf.reduce_sum(TABLE + index), {placeholder: TABLE})  # the line to change

    return run_round


def reload_saved_model(is_fixed):
    module, words = tf.Module(), tf.strings.as_string(tf.range(150_000))
    module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, tf.range(150_000)), -1)
    tf.saved_model.save(module, "lookup")
    models = [None]

    def run_round(index):
        if not (is_fixed and index):
            models[0] = tf.saved_model.load("lookup")  # the line to change

    return run_round


def scan_with_talos(is_fixed):
    import talos

    def train_model(*arguments):
        return fit_model(model := build_model(2500)), model

    def run_round(index):
        if index == 15:
            options = {"save_weights": not is_fixed, "disable_progress_bar": True}
            arguments = np.ones((8, 1)), np.ones(8), {"seed": list(range(8))}, train_model, "scan"
            talos.Scan(*arguments, **options)  # the line to change

    return run_round


trace_case(globals(), 16)
