"""The dictionary keys that a retainer path may show."""

from collections.abc import Callable


def is_allowed_key(key: str, is_source_identifier: Callable[[str], bool]) -> bool:
    """Return whether `key` is in source code or is one of Keras's log keys.

    Keras generates those at run time: "loss", and each metric name with the prefix "val_". The rule is not in an
    adapter because it also applies in `fitprobe.why` and in worker processes, where no adapter is attached.
    """
    return key in ("loss", "val_loss") or any(map(is_source_identifier, {key, key.removeprefix("val_")}))
