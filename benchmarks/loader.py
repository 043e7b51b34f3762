"""The dataset of the `workers` workload, at module level so that spawned workers can import it."""

import keras
import numpy as np
from numpy.typing import NDArray


class Spectra(keras.utils.PyDataset):
    def __init__(self, batch_count: int, shape: tuple[int, int]) -> None:
        super().__init__(workers=2, use_multiprocessing=True)
        self.batch_count = batch_count
        self.row_count, self.feature_count = shape

    def __len__(self) -> int:
        return self.batch_count

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        signals = np.random.default_rng(index).standard_normal((self.row_count, 4096))
        x = np.abs(np.fft.rfft(signals, norm="ortho"))[:, : self.feature_count].astype(np.float32)
        return x, x.mean(axis=1)
