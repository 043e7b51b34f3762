"""Indexes the statements and calls in the user's source by the names that they use."""

import ast
import linecache
import re
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import Struct

from fitprobe.attribution.stored_values import ScopeBindings, StoredValue
from fitprobe.runtime.source_lines import build_location
from fitprobe.runtime.user_code import UserCodeClassifier, get_innermost_frames, iterate_frames
from fitprobe.tracefile.fields import Location

# Per search, among the files that contain the text. Indexing takes about a second for a million characters.
MAX_FILES, MAX_CHARACTERS = 40, 300_000
_INSERT_METHODS = frozenset(
    {
        "append",
        "appendleft",
        "extend",
        "extendleft",
        "add",
        "insert",
        "update",
        "setdefault",
        "put",
        "put_nowait",
        "write",
        "__setitem__",
    }
)
_INSERT_FUNCTIONS = frozenset({"heappush", "insort", "insort_left", "insort_right", "setattr"})
# What follows the name of a container in a statement that inserts into it, or into one of its items.
_INSERTION_PATTERN = rf"(?:(?:\[.*\])?(?:\.(?:{'|'.join(sorted(_INSERT_METHODS))})\(| *[+|]=)|\[.*\] *=(?!=))"
_CONVERSION_FUNCTIONS = frozenset(
    {"convert_to_tensor", "constant", "cast", "tensor", "device_put", "astype", "array", "copy"}
)
_IGNORE_WARNINGS_FILTER = ("ignore", None, Warning, re.compile("<fitprobe>"), 0)
_CACHE_DECORATORS = frozenset({"lru_cache", "cache", "cached"})


class NameUsage(Struct, frozen=True):
    """A statement or call that uses a name: `self.log["a"].append(x)` is an "add" on ("self", "log", "a")."""

    operation: str  # "add", "rebuild" (from its old value), "cache", "assign", "convert", "define" or "call"
    names: tuple[str, ...]
    file: str
    line: int
    scopes: tuple[str, ...]  # the enclosing classes and functions, outermost first
    is_in_loop: bool = False
    is_in_handler: bool = False
    is_call_assignment: bool = False
    stored_value: StoredValue | None = None

    @property
    def location(self) -> Location:
        return build_location(self.file, self.line, self.scopes[-1] if self.scopes else "<module>")


class Alias(Struct, frozen=True):
    source: str
    name: str
    function: str  # the scope of the alias; "" for an attribute, which is valid in every scope


class SourceIndex(ast.NodeVisitor):
    def __init__(self, file: str) -> None:
        self.usages: list[NameUsage] = []
        self.aliases: list[Alias] = []
        self.parameters: dict[str, list[str]] = {}
        self.arguments: list[tuple[str, int | str, str]] = []  # function, position or keyword, the name passed
        self._file, self._scopes, self._loop_depth, self._handler_depth = file, list[str](), 0, 0
        self._bindings: list[ScopeBindings] = []  # of the enclosing scopes, outermost first

    def visit_Module(self, node: ast.Module) -> None:
        self._visit_body(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._visit_scope(node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        name = self._scopes[-1] if node.name == "__init__" and self._scopes else node.name
        self.parameters[name] = [
            parameter.arg
            for parameter in (*node.args.posonlyargs, *node.args.args)
            if parameter.arg not in ("self", "cls")
        ]
        self._add_usage("define", (node.name,), node)
        for decorator in node.decorator_list:
            decorator_names = _extract_names(decorator)
            is_cache = bool(_CACHE_DECORATORS.intersection(decorator_names))
            self._add_usage("cache", (node.name,), decorator) if is_cache else self._add_usage(
                "call", decorator_names, node
            )
        defaults = zip(reversed(node.args.args), reversed(node.args.defaults), strict=False)
        for argument, default in (*defaults, *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)):
            if isinstance(default, ast.List | ast.Dict | ast.Set | ast.Call):
                self.aliases.append(Alias(node.name, argument.arg, node.name))
        self._visit_scope(node)

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self._add_aliases(node.target, node.iter)
        self.visit_While(node)

    visit_AsyncFunctionDef, visit_AsyncFor = visit_FunctionDef, visit_For

    def visit_While(self, node: ast.While | ast.For | ast.AsyncFor) -> None:
        self._loop_depth += 1
        self.generic_visit(node)
        self._loop_depth -= 1

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self._handler_depth += 1
        self.generic_visit(node)
        self._handler_depth -= 1

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._add_usage("add", _extract_names(node.target), node)
        self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.visit_Assign(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_Assign(self, node: ast.Assign) -> None:
        read_names = {
            _extract_names(part) for part in ast.walk(node.value) if isinstance(part, ast.Name | ast.Attribute)
        }
        is_cache = bool(_CACHE_DECORATORS.intersection(_extract_names(node.value)))
        calls = (_extract_names(part.func)[-1:] for part in ast.walk(node.value) if isinstance(part, ast.Call))
        is_conversion = any(_CONVERSION_FUNCTIONS.intersection(called_names) for called_names in calls)
        for full_target in node.targets:
            for target in full_target.elts if isinstance(full_target, ast.Tuple) else [full_target]:
                operation = (
                    "add"
                    if isinstance(target, ast.Subscript)
                    else "rebuild"
                    if _extract_names(target) in read_names
                    else "assign"
                )
                stored_value = (
                    self._bindings[-1].describe_assignment(target, node.value)
                    if isinstance(target, ast.Subscript) and target is full_target
                    else None
                )
                self._add_usage("cache" if is_cache else operation, _extract_names(target), node, stored_value)
                if is_conversion:
                    self._add_usage("convert", _extract_names(target), node)
            self._add_aliases(full_target, node.value)
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        names = _extract_names(node.func)
        if names and names[-1] in _INSERT_METHODS and isinstance(node.func, ast.Attribute):
            self._add_usage("add", names[:-1], node, self._bindings[-1].describe_call(node))
        elif names and names[-1] in _INSERT_FUNCTIONS and node.args:
            self._add_usage("add", _extract_names(node.args[0]), node)
        self._add_usage("call", names, node)
        arguments: list[tuple[int | str, ast.expr]] = [*enumerate(node.args)]
        arguments += [(keyword.arg or "", keyword.value) for keyword in node.keywords]
        for key, argument in arguments:
            if names and (passed_names := _extract_names(argument)):
                self.arguments.append((names[-1], key, passed_names[-1]))
        self.generic_visit(node)

    def _visit_scope(self, node: ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self._scopes.append(node.name)
        self._visit_body(node)
        self._scopes.pop()

    def _visit_body(self, node: ast.AST) -> None:
        self._bindings.append(ScopeBindings(node))
        self.generic_visit(node)
        self._bindings.pop()

    def _add_usage(
        self, operation: str, names: tuple[str, ...], node: ast.expr | ast.stmt, stored_value: StoredValue | None = None
    ) -> None:
        if names:
            context_flags = self._loop_depth > 0, self._handler_depth > 0
            is_call_assignment = isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
            self.usages.append(
                NameUsage(
                    operation,
                    names,
                    self._file,
                    node.lineno,
                    tuple(self._scopes),
                    *context_flags,
                    is_call_assignment,
                    stored_value,
                )
            )

    def _add_aliases(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._add_aliases(*pair)
        elif isinstance(target, ast.Name | ast.Attribute) and (target_names := _extract_names(target)):
            function = self._scopes[-1] if self._scopes and isinstance(target, ast.Name) else ""
            source = [name for name in _extract_names(value) if name not in ("get", "setdefault", "values")]
            self.aliases += [Alias(name, target_names[-1], function) for name in source[-1:]]


def _extract_names(node: ast.expr) -> tuple[str, ...]:
    match node:
        case ast.Name(id=name):
            return (name,)
        case ast.Attribute(value=value, attr=name) | ast.Subscript(value=value, slice=ast.Constant(value=str(name))):
            return (*_extract_names(value), name)
        case ast.Subscript(value=inner) | ast.Call(func=inner):
            return _extract_names(inner)
    return ()


@lru_cache(maxsize=3 * MAX_FILES)  # a retainer takes three searches
def _build_index(file: str, source: str) -> SourceIndex:
    index = SourceIndex(file)
    # The interpreter has already issued these warnings. `catch_warnings` would revert other threads' changes.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_WARNINGS_FILTER)
    try:
        index.visit(ast.parse(source, "<fitprobe>"))
    except (SyntaxError, ValueError, RecursionError):
        pass  # edited since it was imported, or not Python at all
    finally:
        with suppress(ValueError):
            filters.remove(_IGNORE_WARNINGS_FILTER)
    return index


def find_source_indexes(classifier: UserCodeClassifier, *texts: str) -> list[SourceIndex]:
    """Return the indexes of the user files that contain one of `texts` or, if those are too many, of the likeliest."""
    if not texts:
        return []
    pattern = "|".join(map(re.escape, sorted(texts)))
    all_sources = ((file, "".join(linecache.getlines(file))) for file in classifier.list_files())
    sources = {file: source for file, source in all_sources if re.search(pattern, source)}
    if len(sources) > MAX_FILES or sum(map(len, sources.values())) > MAX_CHARACTERS:
        sources = _select_likeliest_sources(sources, pattern)
    return [_build_index(file, source) for file, source in sources.items()]


def _select_likeliest_sources(sources: dict[str, str], pattern: str) -> dict[str, str]:
    """Prefer a file that inserts into a name matching `pattern`, then a running one, then one with the whole word."""
    running_files = {
        frame.f_code.co_filename for innermost in get_innermost_frames().values() for frame in iterate_frames(innermost)
    }
    # The start of the word is tested last, since a pattern that begins with a literal is searched much faster.
    word = re.compile(rf"(?:{pattern})\b")
    insertion = re.compile(rf"(?:{pattern})\b{_INSERTION_PATTERN}")

    def has_match(expression: re.Pattern[str], source: str) -> bool:
        return any(not source[match.start() - 1].isidentifier() for match in expression.finditer(source))

    def get_rank(file: str) -> tuple[bool, bool, bool, int]:
        source = sources[file] + "\n"
        return has_match(insertion, source), file in running_files, has_match(word, source), -len(source)

    selected: dict[str, str] = {}
    remaining_length = MAX_CHARACTERS
    for file in sorted(sources, key=get_rank, reverse=True)[:MAX_FILES]:
        if len(sources[file]) <= remaining_length or not selected:
            selected[file], remaining_length = sources[file], remaining_length - len(sources[file])
    return selected
