"""Describes the value that a statement stores into a container: its possible types, and the code that creates it."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct

_NUMBER_TYPES = frozenset({"int", "float", "bool"})
_SINGLE_ITEM_METHODS = frozenset({"append", "appendleft", "add", "insert", "put", "put_nowait"})
_TYPE_BY_SYNTAX: dict[type, str] = {
    ast.JoinedStr: "str",
    ast.List: "list",
    ast.ListComp: "list",
    ast.Dict: "dict",
    ast.DictComp: "dict",
    ast.Set: "set",
    ast.SetComp: "set",
    ast.Tuple: "tuple",
}
_TYPE_BY_BUILTIN = {name: name for name in (*_NUMBER_TYPES, "str", "bytes", "list", "dict", "set", "tuple")} | {
    "len": "int",
    "repr": "str",
}
_KEY_TYPES = frozenset({"str", "bytes", "int", "tuple", "frozenset"})


class StoredValue(Struct, frozen=True):
    depth: int  # edges from the last name in the statement's target to the value
    types: frozenset[str]  # empty if unknown
    lines: frozenset[int]  # of the expression, and of the assignments to the variables that it reads
    callees: frozenset[str]  # the names of the functions that those lines call


class ScopeBindings:
    """The expressions that one function or module assigns to each variable; None stands for an unknown value."""

    def __init__(self, scope: ast.AST) -> None:
        self._scope = scope

    @cached_property
    def _values(self) -> dict[str, list[ast.expr | None]]:
        values: dict[str, list[ast.expr | None]] = defaultdict(list)
        value_by_target: dict[ast.expr, ast.expr] = {}
        for node in _iterate_scope_nodes(self._scope):
            match node:
                case ast.Assign(targets=targets, value=value):
                    value_by_target |= dict.fromkeys(targets, value)
                case (
                    ast.For(target=target, iter=ast.Call(func=ast.Name(id="range")))
                    | ast.For(target=ast.Tuple(elts=[target, _]), iter=ast.Call(func=ast.Name(id="enumerate")))
                ):
                    value_by_target[target] = ast.copy_location(ast.Constant(0), target)
                case ast.Name(id=name, ctx=ast.Store()):
                    values[name].append(value_by_target.get(node))
                case ast.arg(arg=name):
                    values[name].append(None)
        return values

    def describe_call(self, call: ast.Call) -> StoredValue | None:
        """Return the value that the method call `call` inserts, or None unless it inserts exactly one."""
        if not (isinstance(call.func, ast.Attribute) and call.func.attr in _SINGLE_ITEM_METHODS and call.args):
            return None
        value = call.args[-1 if call.func.attr == "insert" else 0]
        return self._describe_value(value, _count_lookups(call.func.value) + 1, frozenset())

    def describe_assignment(self, target: ast.Subscript, value: ast.expr) -> StoredValue | None:
        if isinstance(target.slice, ast.Slice):
            return None
        # A dictionary's keys and values have the same retainer.
        return self._describe_value(value, _count_lookups(target), self._infer_types(target.slice) or _KEY_TYPES)

    def _describe_value(self, value: ast.expr, depth: int, key_types: frozenset[str]) -> StoredValue:
        expressions, visited_names = [value], set[str]()
        lines, callees = set[int](), set[str]()
        while expressions:
            expression = expressions.pop()
            lines.update(range(expression.lineno, (expression.end_lineno or expression.lineno) + 1))
            for node in ast.walk(expression):
                match node:
                    case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                        callees.add(name)
                    case ast.Name(id=name) if name not in visited_names:
                        visited_names.add(name)
                        expressions += filter(None, self._values.get(name, ()))
        types = self._infer_types(value)
        return StoredValue(depth, types and types | key_types, frozenset(lines), frozenset(callees))

    def _infer_types(self, value: ast.expr | None, visited_names: frozenset[str] = frozenset()) -> frozenset[str]:
        match value:
            case ast.Constant(value=constant):
                return frozenset({type(constant).__name__})
            case ast.Call(func=ast.Name(id=name)) if name in _TYPE_BY_BUILTIN and name not in self._values:
                return frozenset({_TYPE_BY_BUILTIN[name]})
            case ast.Call(func=ast.Attribute(attr="item"), args=[]):
                return _NUMBER_TYPES
            case ast.BinOp(left=left, right=right):
                operand_types = [self._infer_types(operand, visited_names) for operand in (left, right)]
                if all(types and types <= _NUMBER_TYPES for types in operand_types):
                    return _NUMBER_TYPES
            case ast.Name(id=name) if name not in visited_names:
                bound_types = [self._infer_types(bound, visited_names | {name}) for bound in self._values.get(name, ())]
                if all(bound_types):
                    return frozenset().union(*bound_types)
            case _ if type(value) in _TYPE_BY_SYNTAX:
                return frozenset({_TYPE_BY_SYNTAX[type(value)]})
        return frozenset()


def _iterate_scope_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of `scope`, each before its children, without those of nested functions and classes."""
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            pending += ast.iter_child_nodes(node)


def _count_lookups(target: ast.expr) -> int:
    """Return the number of subscripts after the last name in `target`. A string key counts as a name."""
    match target:
        case ast.Subscript(slice=ast.Constant(value=str())):
            return 0
        case ast.Subscript(value=container):
            return 1 + _count_lookups(container)
    return 0
