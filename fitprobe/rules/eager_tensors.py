"""Finds tensors that Python code retains, directly or through a gradient tape or an autograd graph."""

from collections.abc import Iterator

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_retainer_claim, format_container_name
from fitprobe.analysis.results import Cause
from fitprobe.analysis.retainer_growth import RetainerGrowth
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.edges import ANY_ITEM
from fitprobe.tracefile.labels import ContentKind
from fitprobe.tracefile.schema import MemoryKind, ObjectRole
from fitprobe.units import format_count

TENSOR_KINDS = (MemoryKind.TENSOR, MemoryKind.WEIGHT_TENSOR, MemoryKind.VARIABLE, MemoryKind.INPUT)


def find_eager_tensors(context: AnalysisContext) -> Iterator[Claim]:
    for growth in context.list_leaking_retainers(
        lambda growth: growth.get_kind_fraction(*TENSOR_KINDS) >= THRESHOLDS.majority_fraction
    ):
        container_name = format_container_name(growth)
        if growth.count_new_objects(ObjectRole.TAPE) > 0:
            title = "Gradient tapes and their tensors are retained"
            remedy = (
                f"Take the gradient at once and keep only the result in {container_name}, "
                "so that the tape can be dropped."
            )
            tape_count = growth.final_retainer.roles[ObjectRole.TAPE]
            evidence = f"{format_count(tape_count, 'tape')} alive, each holding its forward pass"
        elif any(content.label.kind is ContentKind.ACTIVATION for content in growth.retainer.contents):
            title = "Retained tensors keep their autograd graphs"
            remedy = (
                f"Store loss.item() or tensor.detach() in {container_name}: "
                "a tensor with a grad_fn keeps its activations."
            )
            if growth.retainer.edge != ANY_ITEM or growth.new_item_count < 1:  # one tensor, such as a recurrent state
                remedy = (
                    f"Each value of {container_name} keeps the graph of all earlier ones. Store its detach(), or its "
                    "item() if it is a sum; for inference, run under torch.no_grad()."
                )
            evidence = ""
        elif growth.retainer.is_single_tensor:
            title, evidence = "One tensor becomes larger at each step", ""
            remedy = f"Bound the shape of {container_name}: truncate it, or pad it to one fixed size that fits."
        else:
            title, remedy, evidence = "Tensors accumulate", _select_remedy(growth, container_name), ""
            if growth.get_kind_fraction(MemoryKind.WEIGHT_TENSOR) > THRESHOLDS.majority_fraction:
                evidence = "they have the shapes of a model's weights, as gradients and copies of the weights do"
        yield build_retainer_claim(
            context, Cause.EAGER_TENSORS, growth, title=title, remedy=remedy, evidence=[evidence]
        )


def _select_remedy(growth: RetainerGrowth, container_name: str) -> str:
    if len(growth.retainer_path) > 1 and growth.retainer_path[-2].capacity:
        return f"Give {container_name} a maxlen that fits in memory, or store smaller tensors, such as uint8 frames."
    return (
        f"Store a Python number in {container_name}, such as float() of a mean, "
        "not the tensor; or bound it, or empty it."
    )
