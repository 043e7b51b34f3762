"""Sets random seeds, interpreter settings and warning filters, and prints what a traced block did to them."""

import gc
import random
import sys
import warnings

import numpy as np
from process_state import list_state_changes, print_results, read_process_state
from tracer_triggers import leak_array, leak_until_tracer_starts, run_steps

import fitprobe

random.seed(1)
np.random.seed(1)
gc.set_threshold(1234, 11, 12)
sys.setswitchinterval(0.00731)
warnings.simplefilter("error")
initial_filters, initial_state = list(warnings.filters), read_process_state()
with fitprobe.trace():
    leak_until_tracer_starts("memray")
    run_steps(leak_array, 20)
added_filters = [entry for entry in warnings.filters if entry not in initial_filters]
print_results(
    changes=list_state_changes(initial_state),
    random_values=[random.random(), np.random.random()],
    expected_random_values=[random.Random(1).random(), np.random.RandomState(1).random()],
    has_initial_filters=[entry for entry in warnings.filters if entry in initial_filters] == initial_filters,
    catch_all_filters=[str(entry) for entry in added_filters if entry[1:4] == (None, Warning, None)],
)
