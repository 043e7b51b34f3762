"""Finds the lines of the user's source that could store into a retainer."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fitprobe.attribution.source_index import Alias, NameUsage, SourceIndex, find_source_indexes
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.edges import ANY_ITEM, Cycle, Edge, EdgeKind
from fitprobe.tracefile.schema import Retainer, RootKind

Candidate = tuple[float, NameUsage]  # the score, higher for a more probable line, and the usage

MAX_ALIAS_DEPTH = 3
TYPE_MISMATCH_PENALTY = 3  # score; exceeds the bonus of a line that is known to have run

_STORING_METHODS = ("set", "add", "log", "put", "store", "record", "save", "push", "register", "report", "remember")
_PLAIN_CONTAINER_TYPES = ("list", "dict", "set", "deque", "defaultdict", "OrderedDict", "tuple")
_OPERATION_SCORES = {"cache": 9, "add": 5, "rebuild": 5, "call": 0}
_VARIABLE_KINDS = (EdgeKind.GLOBAL, EdgeKind.LOCAL, EdgeKind.CLOSURE_VARIABLE, EdgeKind.FRAME_VARIABLE)
_MEMBER_KINDS = (EdgeKind.ATTRIBUTE, EdgeKind.KEY)


def find_calls(classifier: UserCodeClassifier, name: str) -> list[NameUsage]:
    """Return one usage for each line that calls a method, or applies a decorator, named `name`."""
    calls = (usage for usage in _iterate_usages(classifier, name) if usage.operation == "call")
    return list({usage.location: usage for usage in calls if usage.names[-1] == name}.values())


def find_conversions(classifier: UserCodeClassifier, edge: Edge) -> list[NameUsage]:
    """Return the assignments of a converted or copied value to the variable or attribute that `edge` names."""
    return _find_usages_of_edge(classifier, edge, ("convert",))


def find_assignments(classifier: UserCodeClassifier, edge: Edge) -> list[NameUsage]:
    """Return the statements that add to the container that `edge` names or, if there are none, that assign it."""
    conversion_locations = {usage.location for usage in find_conversions(classifier, edge)}  # they create arrays
    assignments = _find_usages_of_edge(classifier, edge, ("assign",))
    return _find_usages_of_edge(classifier, edge, ("add",)) or [
        usage for usage in assignments if usage.location not in conversion_locations
    ]


def is_stored_by_user(classifier: UserCodeClassifier, path: Sequence[Retainer]) -> bool:
    """Return whether user code assigns or adds to the attribute at the end of `path`."""
    usages = _find_usages_of_edge(classifier, path[-1].edge, ("assign", "add", "rebuild"))
    # `self.name` in the user's code is not an attribute of a library's object.
    return any(path[-2].is_user_type or usage.names[:-1] != ("self",) for usage in usages)


def _find_usages_of_edge(classifier: UserCodeClassifier, edge: Edge, operations: tuple[str, ...]) -> list[NameUsage]:
    if not (name := _get_source_name(edge)):
        return []
    is_variable = edge.kind in (EdgeKind.GLOBAL, EdgeKind.LOCAL)
    return [
        usage
        for usage in _iterate_usages(classifier, name)
        if usage.operation in operations and usage.names[-1] == name and is_variable == (len(usage.names) == 1)
        if not edge.function or edge.function in usage.scopes
    ]


def find_store_candidates(classifier: UserCodeClassifier, path: Sequence[Retainer]) -> list[Candidate]:
    """Return the candidates for the last retainer of `path`, which starts at a root."""
    root = path[0]
    if root.origin is RootKind.GARBAGE:
        return list(_find_cycle_assignments(classifier, root.cycle)) if root.cycle else []
    names_by_depth = {depth: name for depth, retainer in enumerate(path) if (name := _get_source_name(retainer.edge))}
    min_depth = 0
    if root.origin is RootKind.LIBRARY:
        # The names before the first user-defined type belong to the library, and match user names only by chance.
        min_depth = next((depth + 1 for depth, retainer in enumerate(path) if retainer.is_user_type), len(path))
    path_names = set(names_by_depth.values())
    for depth, name in reversed(names_by_depth.items()):
        if depth >= min_depth and (candidates := list(_score_stores(classifier, name, path, depth, path_names))):
            is_cache = any(retainer.edge.kind is EdgeKind.CACHE for retainer in path[depth:])
            if is_cache and all(usage.operation == "call" for _, usage in candidates):  # it is called by another name
                caches = [usage for usage in _iterate_usages(classifier, "cache") if usage.operation == "cache"]
                return [(1.0, usage) for usage in caches] if len(caches) == 1 else candidates
            return candidates
    if root.origin is RootKind.LIBRARY:
        return list(_find_library_calls(classifier, path))
    if path[-1].edge.kind in _VARIABLE_KINDS and path[-1].is_single_tensor:  # a larger one replaces it in each step
        return [
            (1.0, usage) for usage in _find_usages_of_edge(classifier, path[-1].edge, ("assign",)) if usage.is_in_loop
        ]
    return []


def _get_source_name(edge: Edge) -> str:
    """Return the identifier by which source code refers to the target of `edge`, or an empty string."""
    return edge.name if edge.kind in (*_VARIABLE_KINDS, *_MEMBER_KINDS) and edge.name.isidentifier() else ""


def _iterate_usages(classifier: UserCodeClassifier, text: str) -> Iterator[NameUsage]:
    """Yield all usages in the user files that contain `text`."""
    for index in find_source_indexes(classifier, text):
        yield from index.usages


def _find_library_calls(classifier: UserCodeClassifier, path: Sequence[Retainer]) -> Iterator[Candidate]:
    """Yield calls of the object that owns the state: `weakref.finalize(...)` for `weakref.finalize._registry`."""
    names = (name for retainer in path for name in retainer.edge.name.split(".") if name)
    for module, name in itertools.pairwise(names):
        yield from ((0.0, usage) for usage in find_calls(classifier, name) if usage.names[-2:] == (module, name))


def _score_stores(
    classifier: UserCodeClassifier, name: str, path: Sequence[Retainer], depth: int, path_names: set[str]
) -> Iterator[Candidate]:
    """Yield the usages that could store into `path[depth]`, whose edge ends in `name`."""
    retainer = path[depth]
    edge = retainer.edge
    owner_scope = path[depth - 1].type if depth else edge.function
    is_attribute = edge.kind in _MEMBER_KINDS
    is_plain_container = retainer.type in _PLAIN_CONTAINER_TYPES
    is_library_attribute = edge.kind is EdgeKind.ATTRIBUTE and not path[depth - 1].is_user_type
    indexes = find_source_indexes(classifier, name)
    callee_indexes = find_source_indexes(classifier, *(f"def {callee}" for callee in _find_callees(name, indexes)))
    aliases = _find_aliases(name, indexes + callee_indexes)
    functions_by_alias = defaultdict(set)
    for alias in aliases:
        functions_by_alias[alias.name].add(alias.function)
    # A local alias is used only in the file that defines it.
    indexes += callee_indexes + find_source_indexes(
        classifier, *{alias.name for alias in aliases if not alias.function}
    )
    usages = [usage for index in dict.fromkeys(indexes) for usage in index.usages]
    conversion_lines = {(usage.file, usage.line) for usage in usages if usage.operation == "convert"}
    container_names = {_get_source_name(item.edge) for item in path if item.type in _PLAIN_CONTAINER_TYPES}
    for usage in usages:
        is_direct = name in usage.names
        is_aliased = not functions_by_alias[usage.names[-1]].isdisjoint(("", *usage.scopes))
        is_link = usage.operation == "assign" and usage.names[-1] == name and edge.is_chain
        is_store = usage.operation in _OPERATION_SCORES and (is_direct or (is_aliased and usage.operation == "add"))
        if not (is_link or is_store):
            continue
        if usage.operation == "call" and (is_plain_container or is_library_attribute or name not in usage.names[-2:]):
            continue
        is_conversion = usage.operation == "rebuild" and (usage.file, usage.line) in conversion_lines
        if is_conversion and (is_plain_container or usage.names[-1] in container_names):
            continue  # its result is an array or a tensor
        score = _OPERATION_SCORES.get(usage.operation, 5) + 0.5 * usage.is_in_loop - ("__init__" in usage.scopes[-1:])
        score += usage.operation == "call" and usage.names[-1].startswith(_STORING_METHODS)
        score += 0.5 * len(path_names.intersection(usage.names)) + (usage.names[-1] == name)
        if is_direct and owner_scope:
            score += 2 if owner_scope in usage.scopes else -2 if edge.function else 0
        if is_direct and is_attribute == (usage.names[0] == name):
            score -= 2  # a variable where an attribute is expected, or the reverse
        if usage.names[-1] == name and _stores_other_type(usage, path[depth:]):
            score -= TYPE_MISMATCH_PENALTY
        yield score, usage


def _stores_other_type(usage: NameUsage, path: Sequence[Retainer]) -> bool:
    """Return whether the value that `usage` stores under `path[0]` cannot have the type of the largest item there."""
    value = usage.stored_value
    if value is None or not value.types or value.depth >= len(path):
        return False
    has_only_item_edges = all(retainer.edge == ANY_ITEM for retainer in path[1 : value.depth + 1])
    return has_only_item_edges and path[value.depth].type not in value.types


def _find_callees(name: str, indexes: list[SourceIndex]) -> set[str]:
    """Return the names of the functions that receive `name` as an argument."""
    return {callee for index in indexes for callee, _, argument_name in index.arguments if argument_name == name}


def _find_aliases(name: str, indexes: list[SourceIndex]) -> set[Alias]:
    """Return the aliases of `name` through up to `MAX_ALIAS_DEPTH` assignments or calls."""
    parameters_by_function = {function: names for index in indexes for function, names in index.parameters.items()}
    all_aliases = [alias for index in indexes for alias in index.aliases]
    for callee, key, argument_name in (argument for index in indexes for argument in index.arguments):
        parameters = parameters_by_function.get(callee, [])
        if key in parameters or (isinstance(key, int) and key < len(parameters)):
            all_aliases.append(Alias(argument_name, key if isinstance(key, str) else parameters[key], callee))
    aliases: set[Alias] = set()
    for _ in range(MAX_ALIAS_DEPTH):
        sources = {name} | {alias.name for alias in aliases}
        aliases |= {alias for alias in all_aliases if alias.source in sources}
    return aliases


def _find_cycle_assignments(classifier: UserCodeClassifier, cycle: Cycle) -> Iterator[Candidate]:
    """Yield the statements that could close the reference cycle `cycle`, whose last edge is the back reference."""
    edges = [link.edge for link in cycle.links]
    if edges and edges[0].kind is EdgeKind.CLOSURE_VARIABLE:  # a recursive nested function
        for usage in _iterate_usages(classifier, f"def {cycle.head}"):
            if usage.operation == "define" and usage.names == (cycle.head,) and usage.scopes:
                yield 1.0, usage
    # An exception that its own frame references.
    for name in (edge.name for edge in edges if edge.kind is EdgeKind.FRAME_VARIABLE):
        for usage in _iterate_usages(classifier, name):
            if usage.operation in ("assign", "add") and usage.names == (name,):
                yield 1.0 + 3 * usage.is_in_handler, usage
    owners = [cycle.head, *(link.target for link in cycle.links)]
    attributes = (
        (owner, edge.name)
        for owner, edge in zip(owners, edges, strict=False)
        if owner and edge.kind is EdgeKind.ATTRIBUTE
    )
    for edge_index, (owner, attribute) in enumerate(attributes):
        # A class that a library generates, as PyTorch does for `ctx`, has no name in any source.
        for usage in _iterate_usages(classifier, owner if owner.isidentifier() else f".{attribute}"):
            if usage.operation in ("assign", "add", "rebuild") and usage.names[-1] == attribute and usage.names[1:]:
                # Of `self.child = Child(self)` and `self.parent = parent`, the second is the back reference.
                score = edge_index / 10 - usage.is_call_assignment / 2
                yield score + (usage.operation != "assign") + (usage.names[0] != "self" or owner in usage.scopes), usage
