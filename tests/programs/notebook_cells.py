"""Notebook cells for tests/report/test_notebook.py. A `# %% name` line starts each cell."""

# ruff: noqa: B018

# %% imports
import weakref

import numpy as np

import fitprobe

# %% mark_and_output_array
fitprobe.mark("cell")
np.ones(8_000_000, "uint8")

# %% output_named_array
displayed = np.ones(1_000_000)
displayed_reference = weakref.ref(displayed)
displayed

# %% raise_with_local_array
batch_references = []


def load_batch():
    batch = np.ones(1_000_000)
    batch_references.append(weakref.ref(batch))
    raise ValueError


load_batch()
