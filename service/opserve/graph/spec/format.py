"""Parses a spec's JSON, and checks its size and the types of its fields against the spec's schema.

Runs in a worker or the user's process.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from opserve.codecs.json_errors import explain_json_error
from opserve.errors import Problem, TooLarge, invalid_model
from opserve.graph.problems import Problems, show, suggest
from opserve.graph.spec.schema import DEFINITIONS
from opserve.system.limits import MAX_SPEC_BYTES

MAX_NODES = 100_000
MAX_DEPTH = 16

_JSON_TYPES: dict[str, tuple[str, Any]] = {
    "object": ("an object", Mapping),
    "array": ("a list", list),
    "string": ("a string", str),
    "integer": ("a whole number", int),
    "boolean": ("true or false", bool),
    "null": ("null", type(None)),
}


def parse_spec(text: bytes, problems: Problems) -> Any:
    """Reports repeated keys, and raises for what is not JSON or is over a limit."""
    if len(text) > MAX_SPEC_BYTES:
        raise TooLarge(
            f"A spec may be at most {MAX_SPEC_BYTES // 2**20} MiB: upload a larger model as .onnx."
        )
    repeated: dict[int, list[str]] = {}  # keys, by the id of their object
    kept: list[Any] = []  # an id is unique only while its object lives

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made = dict(pairs)
        if len(made) < len(pairs):
            repeated[id(made)] = [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]
            kept.append(made)
        return made

    document = _decode(text, make_object)
    if repeated:
        _report_repeated(document, repeated, problems)
    return document


def _decode(text: bytes, make_object: Any) -> Any:
    try:
        source = text.decode(json.detect_encoding(text))
        document = json.loads(source, object_pairs_hook=make_object)
        if re.search(r"\\u[dD][89a-fA-F]", source):
            json.dumps(document, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        message = explain_json_error("The spec", error)
        raise invalid_model([Problem("error", "syntax_error", message, path="")]) from None
    return document


def _report_repeated(document: Any, repeated: Mapping[int, list[str]], problems: Problems) -> None:
    pending = [(document, problems)]
    while pending:
        value, place = pending.pop()
        for key in repeated.get(id(value), ()):
            place.at(key).error("duplicate_name", f"{show(key)} is defined twice: rename or remove one.")
        pending += [(inner, place.at(key)) for key, inner in members(value) if isinstance(inner, dict | list)]


def check_size(document: Any, problems: Problems) -> None:
    total, pending = 0, [(document, 0, problems)]
    while pending:
        graph, depth, place = pending.pop()
        nodes = graph.get("nodes") if isinstance(graph, Mapping) else None
        total += len(nodes) if isinstance(nodes, list) else 0
        check_limits(total, depth, place)
        for position, node in members(nodes):
            pending += [
                (inner, depth + 1, place.at("nodes", position, *at)) for at, inner in subgraphs_of(node)
            ]


def check_limits(nodes: int, depth: int, problems: Problems) -> None:
    if nodes > MAX_NODES:
        message = f"A spec may have at most {MAX_NODES:,} nodes: upload a larger model as .onnx."
    elif depth > MAX_DEPTH:
        message = f"Subgraphs may be at most {MAX_DEPTH} deep: flatten some of them."
    else:
        return
    raise TooLarge(message, problems=[Problem("error", TooLarge.code, message, path=problems.path)])


def members(container: Any) -> Iterable[tuple[Any, Any]]:
    """The keys or positions and the values of an object or list, and nothing for anything else."""
    if isinstance(container, list):
        return enumerate(container)
    return container.items() if isinstance(container, Mapping) else ()


def is_subgraph(value: Any) -> bool:
    return isinstance(value, Mapping) and ("nodes" in value or "outputs" in value)


def subgraphs_of(node: Any) -> Iterator[tuple[tuple[str | int, ...], Mapping[str, Any]]]:
    """Each subgraph among a node's attributes, with the keys that lead to it."""
    for name, value in members(node.get("attributes") if isinstance(node, Mapping) else None):
        keys: tuple[str | int, ...] = ("attributes", name)
        if isinstance(value, Mapping) and "value" in value:
            keys, value = (*keys, "value"), value["value"]
        if is_subgraph(value):
            yield keys, value
        elif isinstance(value, list) and value and is_subgraph(value[0]):
            yield from (((*keys, index), item) for index, item in enumerate(value) if is_subgraph(item))


def checked_fields(value: Any, definition: str, problems: Problems) -> dict[str, Any]:
    """The fields of an object that the schema's `definition` allows. The others are reported."""
    schema = DEFINITIONS[definition]
    noun, known = schema["title"], schema["properties"]
    if not isinstance(value, Mapping):
        problems.error("bad_field", f"{noun} is an object, not {show(value)}: give it {', '.join(known)}.")
        return {}
    fields = {}
    for key, given in value.items():
        if key not in known:
            problems.at(key).error("unknown_field", f"{noun} has no field {show(key)}: {suggest(key, known)}")
        elif given is not None and _has_type(key, given, known[key].get("type"), problems):
            fields[key] = given
    for key in schema.get("required", ()):
        if value.get(key) is None:
            problems.error("missing_field", f"{noun} needs the field {key!r}: add it.")
    return fields


def _has_type(key: str, given: Any, allowed: str | list[str] | None, problems: Problems) -> bool:
    if allowed is None:
        return True
    options = [_JSON_TYPES[name] for name in ([allowed] if isinstance(allowed, str) else allowed)]
    if any(isinstance(given, kind) and isinstance(given, bool) == (kind is bool) for _, kind in options):
        return True
    wanted = " or ".join(words for words, _ in options)
    problems.at(key).error("bad_field", f"The field {key!r} is {show(given)}: make it {wanted}.")
    return False


def checked_constant(value: Any, problems: Problems) -> Any:
    return checked_fields(value, "tensor", problems) if isinstance(value, Mapping) else value
