"""Sizes of the pixel buffers of Pillow and matplotlib, which are outside the Python heap."""

from typing import Any

from fitprobe.heap.introspection import get_loaded_global
from fitprobe.heap.type_registry import Payload, TypeRegistry
from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.schema import MemoryKind


def register_types(registry: TypeRegistry) -> None:
    core = get_loaded_global("PIL.Image", "core")
    if get_loaded_global("PIL._imaging", "new") is not None:
        registry.size_functions[type(core.new("L", (0, 0)))] = _measure_image
    if renderer_type := get_loaded_global("matplotlib.backends.backend_agg", "RendererAgg"):
        registry.size_functions[renderer_type] = _measure_renderer


def _measure_image(image: Any) -> list[Payload]:
    width, height = image.size
    bytes_per_pixel = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    label = ContentLabel(ContentKind.IMAGE, dtype=image.mode, shape=(width, height))
    return [Payload(MemoryKind.OBJECT, width * height * bytes_per_pixel, label)]


def _measure_renderer(renderer: Any) -> list[Payload]:
    width, height = int(renderer.width), int(renderer.height)
    return [
        Payload(
            MemoryKind.OBJECT, width * height * 4, ContentLabel(ContentKind.IMAGE, dtype="RGBA", shape=(width, height))
        )
    ]
