"""Byte constants, parsing of sizes, and formatting of sizes, durations and counts."""

import math
import re

KB = 1_000
MB = 1_000_000
GB = 1_000_000_000

_SIZE_PATTERN = re.compile(
    r"(?P<number>\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:(?P<prefix>[kmgtp])(?P<binary>i)?b?|(?P<bytes>b|bytes?))?",
    re.IGNORECASE,
)
_SECONDS_BY_UNIT = {
    **dict.fromkeys(("", "s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}


def parse_bytes(text: str) -> int:
    """Return the size that `text` gives, such as "50MB", "1.5 GiB" or "0"."""
    match = _SIZE_PATTERN.fullmatch(text.strip())
    # A bare 50 is far more often meant as megabytes than as bytes, so neither is assumed.
    if match is None or not (match["prefix"] or match["bytes"] or float(match["number"]) == 0):
        raise ValueError(f"{text!r} is not a size with a unit, such as 50MB or 1.5GiB")
    exponent = "kmgtp".index(match["prefix"].lower()) + 1 if match["prefix"] else 0
    return round(float(match["number"]) * math.pow(1024 if match["binary"] else 1000, exponent))


def format_bytes(size_bytes: float, *, signed: bool = False) -> str:
    """Return a size such as "512 B", "8.0 MB" or "160 MB": at most three significant digits and one decimal place."""
    sign = "-" if size_bytes < 0 else "+" if signed else ""
    magnitude = abs(size_bytes)
    if not 999.5 <= magnitude < math.inf:
        return f"{sign}{magnitude:.0f} B"
    import humanize  # not at module level, because starting a trace imports this module

    # The precision depends on the number of digits after rounding: 999.5 kB becomes 1.0 MB, and 9.95 MB 10.0 MB.
    digit_count = len(str(int(magnitude / 0.9995)))
    if digit_count % 3 == 1:
        digit_count = len(str(int(magnitude / 0.995)))
    magnitude = max(magnitude, 10 ** (digit_count - 1))
    # Unlike `naturalsize`, `metric` ignores a locale that the job has set with `humanize.activate`.
    return sign + humanize.metric(magnitude, "B", precision=2 if digit_count % 3 == 1 else 3)


def format_duration(seconds: float) -> str:
    """Return a duration such as "0.25 s", "8 min" or "2 h". humanize has no abbreviated units."""
    for unit, unit_seconds in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 1.5 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.{0 if seconds >= 10 else 1 if seconds >= 1 else 2}f} s"


def format_count(count: float, noun: str, plural: str = "") -> str:
    """Return the rounded `count` with `noun` in the matching number, such as "3 epochs"."""
    if round(count) != 1:
        noun = plural or noun + ("es" if noun.endswith(("tch", "s")) else "s")
    return f"{round(count):,} {noun}"


def parse_seconds(text: str) -> float:
    """Parse a duration such as `90`, `90s`, `1.5 min` or `2h`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _SECONDS_BY_UNIT:
        raise ValueError(f"{text!r} is not a duration, such as 90s, 10min or 2h")
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]]
