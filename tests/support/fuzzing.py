"""Runs the commands on corrupted traces of each format, with resource limits. Any traceback or warning is a failure.

For a long run: PYTHONPATH=tests python -m support.fuzzing FIRST_SEED COUNT [MORE_TRACES ...]
"""

import resource
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from random import Random

import msgspec
from support.synthetic import ADVERSARIAL_TEXTS, EVERY_RECORD, encode_trace, run_command, write_trace

from fitprobe.tracefile.framing import PREAMBLE, iterate_frames
from fitprobe.tracefile.reader import iterate_records
from fitprobe.units import GB

TRACES_DIRECTORY = Path(__file__).parents[1] / "traces"
MAX_MEMORY_BYTES = 2 * GB
MAX_CPU_SECONDS = 20
ADVERSARIAL_VALUES = {
    bool: [False, True],
    int: [0, 0, 0, 1, 1, 2, 3, -1, 10**8, 10**9, 2**31, 2**50, 2**50],
    float: [0.0, 0.0, 5e-324, 1e-9, 1.0, 1e10, float("nan"), float("inf")],
    str: [
        *ADVERSARIAL_TEXTS,
        "",
        "",
        " ",
        "\n",
        "\0",
        "x" * 20_000,
        "start",
        "end",
        "epoch 1",
        "second 1",
        "step",
        "call",
        "mark",
        ".<" * 5000,
        "a " * 5000,
    ],
}


def list_payloads(data):
    return [bytes(frame.payload) for frame in iterate_frames(data)]


def encode_in_same_format(records, data):
    return encode_trace(records, version=PREAMBLE.unpack_from(data)[1])


def iterate_field_paths(value, path=()):
    """Yield the key path of every nested field of a decoded record."""
    fields = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, field in fields:
        yield (*path, key)
        yield from iterate_field_paths(field, (*path, key))


def corrupt_value(value, random):
    if type(value) in (int, float) and random.random() < 0.3:
        return type(value)(value * random.choice([0.5, 2, 1000])) if abs(value) < 2**50 else value
    if type(value) in ADVERSARIAL_VALUES:
        return random.choice(ADVERSARIAL_VALUES[type(value)])
    if isinstance(value, list) and random.random() < 0.5:
        return random.choice([value[:1], value[:-1], value[::-1]])
    return None if value is None else type(value)()


def corrupt_field(record, field_path, random):
    try:
        for key in field_path[:-1]:
            record = record[key]
        record[field_path[-1]] = corrupt_value(record[field_path[-1]], random)
    except (LookupError, TypeError):  # this record has no such field
        pass


def corrupt_record_values(data, random):
    """Insert adversarial values with valid checksums, so that they reach the rules and the renderers."""
    records = list(map(msgspec.msgpack.decode, list_payloads(data)))
    for _ in range(random.choice([1, 2, 4, 8])):
        tag = random.choice(sorted({record[0] for record in records}) + [2, 3] * 3)
        same_tag_records = [record for record in records if record[0] == tag] or records
        target, draw = random.choice(same_tag_records), random.random()
        if draw < 0.1 and len(records) > 2:
            records = records[: random.randrange(2, len(records))]
        elif draw < 0.2:
            records.insert(random.randrange(len(records)), target)
        elif field_paths := [field_path for field_path in iterate_field_paths(target) if field_path != (0,)]:
            # The first retainers are the largest, and the ones that the rules examine.
            field_path = random.choice(
                [field_path for field_path in field_paths if len(field_path) < 2 or field_path[1] in range(12)]
                or field_paths
            )
            shared_seed = random.random() if draw < 0.6 else None
            for record in [target] if draw > 0.75 else same_tag_records:
                corrupt_field(record, field_path, Random(shared_seed) if shared_seed else random)
    return encode_in_same_format(records, data)


def corrupt_bytes(data, random):
    changed = bytearray(data)
    for _ in range(random.choice([1, 3, 20])):
        index = random.randrange(random.choice([30, len(data), len(data)]))
        changed[index : index + random.choice([0, 1, 1, 50])] = random.randbytes(random.choice([0, 1, 1, 8]))
    return bytes(changed)


def corrupt_payload(data, random):
    """Change the bytes of one payload and recompute its checksum, so that they reach the decoder."""
    payloads = list_payloads(data)
    index = random.randrange(len(payloads))
    payloads[index] = corrupt_bytes(payloads[index], random) or b"\0"
    return encode_in_same_format(map(msgspec.Raw, payloads), data)


def corrupt_checksums(data, random):
    """Invalidate some frames, so that the records that remain refer to lost samples and definitions."""
    changed, frames = bytearray(data), list(iterate_frames(data))
    for frame in random.sample(frames, random.choice([1, 3, len(frames) // 2])):
        changed[frame.offset + 4] ^= 1
    return bytes(changed)


def run_fuzz_case(seed, originals, directory):
    random = Random(seed)
    original, file = random.choice(originals), directory / "corrupted.bin"
    corrupt_trace = random.choice([corrupt_bytes, corrupt_payload, corrupt_checksums, *[corrupt_record_values] * 6])
    file.write_bytes(corrupt_trace(original.read_bytes(), random))
    for arguments in (
        ["report", file, "--fail-over", random.choice(["50MB", "1MB/epoch", "1GB/h"])],
        random.choice(
            [
                ["report", file, "--from", "epoch 2", "--to", random.choice(["epoch 3", "epoch 7", "end"])],
                ["report", file, original],
                ["diff", *random.sample([file, original], 2)],
                ["why", file, random.choice(["ndarray", "list", "uint8", "absent"])],
            ]
        ),
    ):
        format_name = random.choices(["terminal", "markdown", "json", "html"], [4, 4, 4, 1])[0]
        result = run_command(*arguments, "--format", format_name)
        assert result.returncode in (0, 1, 2)
        assert result.stdout or len(result.stderr.splitlines()) == 1
        assert "\x1b" not in result.stdout + result.stderr
        if format_name == "json" and result.stdout:
            msgspec.json.decode(result.stdout)


def main(first_seed, count, *more_traces):
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    warnings.simplefilter("error", RuntimeWarning)
    warnings.simplefilter("error", UserWarning)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        *leaking, _ = iterate_records(write_trace(directory / "plain.bin").read_bytes())
        (directory / "mixed.bin").write_bytes(encode_trace(leaking + EVERY_RECORD[4:]))
        originals = [
            *sorted(directory.iterdir()),
            *sorted(TRACES_DIRECTORY.glob("v*.bin")),
            *(TRACES_DIRECTORY / "corpus" / f"{name}.bin" for name in ("garbage_cycles", "retracing")),
            *map(Path, more_traces),
        ]
        for seed in range(int(first_seed), int(first_seed) + int(count)):
            print("seed", seed, flush=True)
            signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)  # SIGVTALRM terminates the process
            run_fuzz_case(seed, originals, directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
