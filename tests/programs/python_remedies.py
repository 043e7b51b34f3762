"""Leaks that need no framework, each with its remedy. Usage: python_remedies.py CASE"""

import collections
import ctypes
import functools
import weakref

import numpy as np
from remedy_runner import trace_case

MB = 10**6
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]


def store_rows(is_fixed):
    rows = collections.deque(maxlen=1) if is_fixed else []

    def run_round(index):
        rows.append(np.ones(8 * MB, "uint8"))  # the line to change

    return run_round


def fill_large_deque(is_fixed):
    frames = collections.deque(maxlen=1 if is_fixed else 100_000)

    def run_round(index):
        frames.append(np.ones(8 * MB, "uint8"))  # the line to change

    return run_round


def cache_results(is_fixed):
    @functools.lru_cache(maxsize=1 if is_fixed else None)  # the line to change
    def load_tile(index):
        return np.ones(8 * MB, "uint8")

    return load_tile


def store_exceptions(is_fixed):
    errors = []

    def parse_batch():
        batch = np.ones(8 * MB, "uint8")
        raise ValueError(len(batch))

    def run_round(index):
        try:
            parse_batch()
        except ValueError as error:
            errors.append(str(error) if is_fixed else error)  # the line to change

    return run_round


def extend_array(is_fixed):
    signal = np.zeros(0, "uint8")

    def run_round(index):
        nonlocal signal
        part = np.ones(8 * MB, "uint8")
        signal = np.concatenate([signal, part.max(keepdims=True) if is_fixed else part])  # the line to change

    return run_round


class Tile:
    def __init__(self, is_fixed):
        self.pixels = np.ones(20 * MB, "uint8")
        self.owner = weakref.ref(self) if is_fixed else self  # the line to change


def drop_cycles(is_fixed):
    return lambda index: Tile(is_fixed)


def allocate_natively(is_fixed):
    def run_round(index):
        block = libc.malloc(12 * MB)  # the line to change
        ctypes.memset(block, 1, 12 * MB)  # the line to change
        libc.free(block if is_fixed else None)

    return run_round


def plot_figures(is_fixed):
    from matplotlib import pyplot

    def run_round(index):
        figure = pyplot.figure()  # the line to change
        figure.add_subplot().plot(np.arange(200_000))
        if is_fixed:
            figure.clear()
            pyplot.close(figure)

    return run_round


def keep_hdf5_files_open(is_fixed):
    import h5py

    files = []

    def run_round(index):
        for number in range(20):
            file = h5py.File(f"{is_fixed}-{index}-{number}.h5", "w")
            file["row"] = [index]
            files.append(file.close() if is_fixed else file)  # the line to change

    return run_round


def run_trials(is_fixed):
    import optuna

    def evaluate_trial(trial):
        return len(Tile(False).pixels)

    study = optuna.create_study()
    return lambda index: study.optimize(evaluate_trial, 1, gc_after_trial=is_fixed)


trace_case(globals())
