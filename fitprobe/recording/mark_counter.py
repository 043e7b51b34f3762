"""Counts the calls of `fitprobe.mark` by the part of their name that is in source code."""

import re
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from fitprobe.runtime.source_lines import escape_surrogates
from fitprobe.runtime.source_names import MAX_NAME_LENGTH, is_source_name, list_code_strings
from fitprobe.runtime.user_code import is_profiler_file
from fitprobe.tracefile.steps import DEFAULT_MARK_NAME, StepTable

MAX_CACHE_SIZE = 1000  # entries in each table of `MarkCounter`
MAX_CALLER_DEPTH = 3  # `mark` may be called through the user's own helpers

_FORMAT_FIELD = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?[-+#0-9.]*[a-zA-Z]")
_TRIMMED_TEXT = re.compile(r"[^\W\d_](?:.*[^\W_])?")  # from the first letter to the last letter or digit


class _CodeLiterals(NamedTuple):
    code: CodeType  # referenced so that its id is not reused
    strings: frozenset[str]
    fragments: re.Pattern[str]


class MarkCounter:
    def __init__(self, step_table: StepTable, counts: dict[int, int]) -> None:
        """`counts` receives the number of marks by step id."""
        self._step_table, self._counts = step_table, counts
        self._ids_by_literal: dict[str, int] = {}
        self._literals_by_code: dict[int, _CodeLiterals] = {}

    def count_mark(self, name: object) -> tuple[int, int]:
        """Return the step id of the mark, and its number."""
        text = name if type(name) is str else str.__str__(str(name))
        step_id = self._ids_by_literal.get(text) or self._define_mark(text)
        count = self._counts[step_id] = self._counts.get(step_id, 0) + 1
        return step_id, count

    def _define_mark(self, text: str) -> int:
        label, is_literal = self._find_label(text)
        step_id = self._step_table.define_mark(label)
        if is_literal and len(self._ids_by_literal) < MAX_CACHE_SIZE:
            self._ids_by_literal[text] = step_id
        return step_id

    def _find_label(self, text: str) -> tuple[str, bool]:
        """Return `text` and True if it is in source code, else the literal parts that the caller formatted it from."""
        frame: FrameType | None = sys._getframe(3)
        while frame is not None and is_profiler_file(frame.f_code.co_filename):
            frame = frame.f_back
        for depth in range(MAX_CALLER_DEPTH):
            if frame is None:
                break
            literals = self._literals_by_code.get(id(frame.f_code)) or self._index_code(frame.f_code)
            if text == DEFAULT_MARK_NAME or text in literals.strings or (depth == 0 and is_source_name(text)):
                return escape_surrogates(" ".join(text.split()))[:MAX_NAME_LENGTH].strip() or DEFAULT_MARK_NAME, True
            if fragments := literals.fragments.findall(text, 0, 4 * MAX_NAME_LENGTH):
                return " ".join(fragments)[:MAX_NAME_LENGTH].strip(), False
            frame = frame.f_back
        return DEFAULT_MARK_NAME, False

    def _index_code(self, code: CodeType) -> _CodeLiterals:
        strings = frozenset(list_code_strings(code))
        parts = (part for text in strings if len(text) <= MAX_NAME_LENGTH for part in _FORMAT_FIELD.split(text))
        fragments = {match[0] for part in parts if part.isprintable() and (match := _TRIMMED_TEXT.search(part))}
        alternatives = "|".join(map(re.escape, sorted(fragments, key=len, reverse=True))) or "(?!)"
        # A fragment may adjoin digits and punctuation, but is never part of a longer word.
        literals = _CodeLiterals(code, strings, re.compile(rf"(?<![^\W\d_])(?:{alternatives})(?![^\W\d_])"))
        if len(self._literals_by_code) >= MAX_CACHE_SIZE:
            self._literals_by_code.clear()
        self._literals_by_code[id(code)] = literals
        return literals
