"""One module per cause. A rule is a function from an `AnalysisContext` to claims.

The order matters: a rule claims the retainers and native bytes that it explains, and later rules get the remainder.
"""

from fitprobe.analysis.claims import Rule
from fitprobe.rules import (
    allocator,
    data_pipeline,
    eager_tensors,
    garbage_cycles,
    input_copies,
    library_state,
    native,
    python_objects,
    retracing,
    stale_models,
    stored_weights,
    unattributed,
    worker_processes,
)

RULES: tuple[Rule, ...] = (
    library_state.find_repeated_loads,
    retracing.find_retracing,
    garbage_cycles.find_garbage_cycles,
    stale_models.find_stale_models,
    stored_weights.find_stored_weights,
    input_copies.find_input_copies,
    data_pipeline.find_data_pipeline_growth,
    eager_tensors.find_eager_tensors,
    python_objects.find_python_objects,
    worker_processes.find_worker_growth,
    library_state.find_library_state_growth,
    native.find_native_growth,
    allocator.find_allocator_growth,
    unattributed.find_unattributed_growth,
)
