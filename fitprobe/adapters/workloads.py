"""What the frameworks' adapters share to describe a training step."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

MAX_PARTS = 5

# The copies of the weights that an optimizer keeps, apart from those that its options add.
_SLOT_COUNTS = {"SGD": 0, "Adafactor": 0, "RMSprop": 1, "Adagrad": 1, "ASGD": 1, "Lion": 1, "Muon": 0}
_SLOT_OPTIONS = ("amsgrad", "momentum", "centered", "use_ema")
_ADAM_SLOT_COUNT = 2


def count_optimizer_slots(class_name: str, options: Mapping[str, Any]) -> int:
    """Return how many copies of the weights an optimizer will keep. An unknown one is taken to be like Adam."""
    option_count = sum(isinstance(value, int | float) and value > 0 for value in map(options.get, _SLOT_OPTIONS))
    return _SLOT_COUNTS.get(class_name, _ADAM_SLOT_COUNT) + option_count


def select_largest_parts(sizes: Counter[str]) -> tuple[tuple[str, int], ...]:
    return tuple(part for part in sizes.most_common(MAX_PARTS) if part[1] > 0)


def get_item_bytes(dtype: Any) -> int:
    name = str(getattr(dtype, "name", dtype))
    return next((bits // 8 for bits in (128, 64, 32, 16) if str(bits) in name), 1)
