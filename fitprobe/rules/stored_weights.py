"""Finds accumulating copies of a model's weights."""

from collections.abc import Iterator

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_retainer_claim, format_container_name
from fitprobe.analysis.results import Cause
from fitprobe.analysis.retainer_growth import RetainerGrowth
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.schema import MemoryKind, Model
from fitprobe.tracefile.steps import Step
from fitprobe.units import format_bytes, format_count


def find_stored_weights(context: AnalysisContext) -> Iterator[Claim]:
    has_gradients = any(
        context.timeline.get_step_counts(step.value)[-1] for step in (Step.GRADIENT, Step.FUNCTION_CALL)
    )

    def measure_weight_fraction(growth: RetainerGrowth) -> float:
        # A tensor with the shape of a weight may be its gradient, unless user code never computed one, or it is in a
        # dictionary, as in a `state_dict`.
        if has_gradients and not (growth.retainer.type in ("dict", "OrderedDict") and growth.new_item_count >= 1):
            return growth.get_kind_fraction(MemoryKind.WEIGHT_COPY)
        return growth.get_kind_fraction(MemoryKind.WEIGHT_COPY, MemoryKind.WEIGHT_TENSOR, MemoryKind.VARIABLE)

    for growth in context.list_leaking_retainers(
        lambda growth: measure_weight_fraction(growth) >= THRESHOLDS.majority_fraction
    ):
        example = ' with model.save_weights(f"{number}.weights.h5")' * bool(context.trace.get_records(Model))
        yield build_retainer_claim(
            context,
            Cause.STORED_WEIGHTS,
            growth,
            title="Copies of model weights accumulate",
            remedy=(
                f"Keep only the copies that you still need in {format_container_name(growth)}, "
                f"such as the best so far; or write each to disk{example}."
            ),
            evidence=[_describe_copies(context, growth, growth.trend.growth_bytes * measure_weight_fraction(growth))],
        )


def _describe_copies(context: AnalysisContext, growth: RetainerGrowth, size_bytes: float) -> str:
    models = [model for model in context.trace.get_records(Model) if model.weight_bytes]
    if not models:
        return ""
    bytes_per_entry = growth.retainer.bytes / max(growth.retainer.count, 1)
    model = min(models, key=lambda model: abs(model.weight_bytes - bytes_per_entry))
    if len({model.weight_bytes for model in models}) > 2:
        return (
            f"the arrays have the shapes of the weights of the {format_count(len(models), 'model')} that were trained"
        )
    copies_text = format_count(max(1, size_bytes / model.weight_bytes), "copy", "copies")
    return (
        f"{copies_text} of the weights of `{model.name}`, {format_bytes(model.weight_bytes)} each, identified by shape"
    )
