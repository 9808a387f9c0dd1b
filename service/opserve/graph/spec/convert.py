"""Builds a model from a JSON spec, and writes any model as a spec. Runs in a worker or the user's process."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from onnx import ModelProto

from opserve.errors import InvalidModel, NotFound, Problem, TooLarge, invalid_model
from opserve.graph.catalogue import Catalogue, check_opset
from opserve.graph.constants import write_constant
from opserve.graph.core import Draft
from opserve.graph.inlining import describe_for, expand_op, inline_node
from opserve.graph.operators import canonical_domain
from opserve.graph.problems import GraphError, Problems, show
from opserve.graph.spec.export import describe_model
from opserve.graph.spec.format import check_size, checked_fields, parse_spec
from opserve.graph.spec.reader import GraphReader
from opserve.graph.spec.schema import FORMAT
from opserve.graph.spec.schema import spec_schema as spec_schema
from opserve.graph.values import Value
from opserve.system.limits import MAX_SPEC_BYTES
from opserve_ops.kernels import METADATA_KEY, KernelError


class Resolver(Protocol):
    def __call__(self, name: str, version: int | None, /) -> ModelProto:
        """A served model with its external data loaded. Raises NotFound or TooLarge."""


def build_spec(
    text: bytes, resolver: Resolver | None, *, portable: bool = False, checks_sizes: bool = True
) -> ModelProto:
    """Raises InvalidModel with every problem, or TooLarge. `portable` expands compiled ops."""
    problems = Problems(keys=())
    document = parse_spec(text, problems)
    model = to_model(read_spec(document, resolver, problems, checks_sizes=checks_sizes).scope.draft)
    if not portable:
        return model
    described = {**describe_model(model), "strict": False}
    return to_model(read_spec(described, None, problems.pinned(), expand_op).scope.draft)


def to_model(draft: Draft) -> ModelProto:
    try:
        return draft.to_model()
    except GraphError as error:
        raise invalid_model([Problem("error", error.code, str(error), path="/nodes")]) from None


def read_spec(
    document: Any,
    resolver: Resolver | None,
    problems: Problems,
    expand: Callable[..., Any] | None = None,
    *,
    checks_sizes: bool = True,
) -> GraphReader:
    """The reader of the whole graph, after it has read a parsed spec without finding a problem."""
    check_size(document, problems)
    fields = checked_fields(document, "spec", problems)
    if fields.get("format", FORMAT) != FORMAT:
        message = f"This release reads format {FORMAT}, not {fields['format']}: upgrade opserve."
        raise invalid_model([Problem("error", "unsupported_format", message, path="/format")])
    draft = Draft(read_catalogue(fields, problems), checks_sizes=checks_sizes)
    draft.doc, draft.metadata = fields.get("doc", ""), _read_metadata(fields.get("metadata", {}), problems)
    inline = functools.partial(_inline, functools.cache(functools.partial(_fetch, resolver, draft)))
    reader = GraphReader(draft.root, problems, inline, expand, strict=fields.get("strict", True))
    reader.read(fields)
    problems.raise_problems()
    return reader


def read_catalogue(fields: Mapping[str, Any], problems: Problems) -> Catalogue:
    given, opsets = fields.get("opset", {}), {}
    for domain, version in given.items() if isinstance(given, Mapping) else [("", given)]:
        with (
            problems.at("opset", domain) if isinstance(given, Mapping) else problems.at("opset")
        ).catching():
            opsets[canonical_domain(domain)] = check_opset(canonical_domain(domain), version)
    catalogue = Catalogue(opsets)
    for name, kernel in fields.get("kernels", {}).items():
        try:
            catalogue.add_kernel(name, kernel)
        except KernelError as error:
            problems.at("kernels", name, *error.field.split("/")[1:]).error("bad_kernel", f"In {error}.")
            catalogue.refuse_kernel(name)
    return catalogue


def _read_metadata(metadata: Mapping[str, Any], problems: Problems) -> dict[str, str]:
    for key, value in metadata.items():
        if key == METADATA_KEY:
            problems.at("metadata", key).error("bad_field", f"{key!r} is reserved: use the field 'kernels'.")
        elif not isinstance(value, str):
            problems.at("metadata", key).error(
                "bad_field", f"{show(value)} is not a string: put it in quotes."
            )
    return dict(metadata)


def _fetch(resolver: Resolver | None, draft: Draft, name: str, version: int | None) -> dict[str, Any]:
    if resolver is None:
        raise GraphError(
            "unknown_model", f"There is no server or store to find {show(name)} in: use POST /build."
        )
    try:
        return describe_for(resolver(name, version), draft.catalogue, f"The model {show(name)}")
    except NotFound as error:
        raise GraphError("unknown_model", error.message) from None


def _inline(
    fetch: Callable[[str, int | None], Any], host: GraphReader, fields: Mapping[str, Any], problems: Problems
) -> Mapping[str, Value]:
    with problems.at("model").catching():
        described = fetch(fields["model"], fields.get("version"))
        return inline_node(host, fields, described, problems)
    return {}


def export_spec(model: ModelProto) -> bytes:
    """JSON that builds a model with the same answers. Raises TooLarge where no such spec is allowed."""
    if model.ByteSize() * 4 // 3 <= MAX_SPEC_BYTES:  # base64 takes four bytes for three
        text = _to_json(describe_exactly(model)).encode()
        if len(text) <= MAX_SPEC_BYTES:
            return text
    limit = f"{MAX_SPEC_BYTES // 2**20} MiB"
    raise TooLarge(f"The model's spec would be over the limit of {limit}: download it as .onnx.")


def describe_exactly(model: ModelProto) -> dict[str, Any]:
    """The runtime runs some models that fail our checks, such as by a wrong shape in an unused branch."""
    described = describe_model(model)
    try:
        read_spec(described, None, Problems(keys=()))
    except InvalidModel:
        return {"format": FORMAT, "strict": False, **described}
    return described


def _to_json(described: Mapping[str, Any]) -> str:
    """One input, constant, node or output to a line, as a person would write it."""
    line = functools.partial(json.dumps, default=write_constant, ensure_ascii=False)
    fields = []
    for key, value in described.items():
        if isinstance(value, list):
            text = "[\n    " + ",\n    ".join(map(line, value)) + "\n  ]"
        elif key in ("constants", "kernels"):
            text = "{\n    " + ",\n    ".join(f"{line(k)}: {line(v)}" for k, v in value.items()) + "\n  }"
        else:
            text = line(value)
        fields.append(f"  {line(key)}: {text}")
    return "{\n" + ",\n".join(fields) + "\n}\n"
