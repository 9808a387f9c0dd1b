"""Reads in a worker what a model depends on and what it says of itself: the user's ops, and its metadata."""

import contextlib

import onnx
import orjson

from opserve.codecs.tasks import LABELS
from opserve.graph.catalogue import RUNTIME_DOMAINS
from opserve.graph.operators import canonical_domain
from opserve.graph.traversal import all_nodes
from opserve.ipc.user_ops import UserOp, code_for
from opserve_ops import registry
from opserve_ops.kernels import KERNEL_DOMAIN, METADATA_KEY

# Metadata is kept in the store's log, and some files hold a whole vocabulary in theirs.
_LONGEST_TEXT = 4096
_MOST_ENTRIES = 100
_MOST_LABEL_BYTES = 1 << 20


def loaded_ops() -> tuple[UserOp, ...]:
    return tuple(UserOp(domain, name, *file) for (domain, name), file in registry.user_files())


def used_ops(model: onnx.ModelProto) -> tuple[UserOp, ...]:
    if not (loaded := loaded_ops()):
        return ()
    built_in = registry.declarations().keys() - {(op.domain, op.name) for op in loaded}
    names = {(canonical_domain(node.domain), node.op_type) for node in all_nodes(model)}
    names -= built_in | {(function.domain, function.name) for function in model.functions}
    return code_for(loaded, (name for name in names if name[0] not in (*RUNTIME_DOMAINS, KERNEL_DOMAIN)))


def read_metadata(model: onnx.ModelProto) -> dict[str, str]:
    """Without the source of kernels, which only a download may show."""
    entries = [entry for entry in model.metadata_props if entry.key not in (METADATA_KEY, LABELS)]
    return {_text(entry.key): _text(entry.value) for entry in entries[:_MOST_ENTRIES]}


def read_labels(model: onnx.ModelProto) -> dict[str, list[str]]:
    """Any file may have this key, with any text."""
    for entry in model.metadata_props:
        if entry.key == LABELS and len(entry.value) <= _MOST_LABEL_BYTES:
            with contextlib.suppress(ValueError, TypeError, AttributeError):
                return {name: list(map(str, names)) for name, names in orjson.loads(entry.value).items()}
    return {}


def read_producer(model: onnx.ModelProto) -> str:
    return f"{_text(model.producer_name)} {_text(model.producer_version)}".strip()


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for text that is not UTF-8."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
