"""Prints docs/op-list.md from the ops' declarations. Arguments are more sources, as for --ops."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from opserve_ops import registry
from opserve_ops.declarations import Attribute, Declaration, Parameter

HEADING = """# Custom op list

The ops that opserve adds to ONNX's. [Custom ops](ops.md) shows how to use them and write more, and
`opserve ops` lists every op. `python ops/op_list.py > docs/op-list.md` writes this page."""
BACK_ENDS = {"cpp": "compiled", "python": "Python", "opencl": "OpenCL"}


def section(op: Declaration) -> str:
    def types(parameter: Parameter) -> str:
        like = parameter.type_like
        return ", ".join(parameter.datatypes) if like is None else f"as `{op.inputs[like].name}`"

    rows = [
        *(f"| input | `{p.name}` | {types(p)} | {p.doc} |" for p in op.inputs),
        *(f"| output | `{p.name}` | {types(p)} | {p.doc} |" for p in op.outputs),
        *(f"| attribute | `{a.name}` | {a.kind.lower()}, {default(a)} | {a.doc} |" for a in op.attributes),
    ]
    facts = f"`{op.domain}`, {BACK_ENDS[op.backend]}{', rowwise' if op.rowwise else ''}."
    table = "\n".join(["| | Name | Type | Notes |", "|---|---|---|---|", *rows])
    return f"## {op.name}\n\n{facts} {op.doc}\n\n{table}"


def default(attribute: Attribute) -> str:
    def shown(value: object) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(shown, value))}]"
        return f"{value:g}" if isinstance(value, float) else str(value)

    return "required" if attribute.default is None else f"default {shown(attribute.default)}"


if __name__ == "__main__":
    registry.load_sources(sys.argv[1:])
    ops = sorted(registry.declarations().values(), key=lambda op: op.name)
    print(HEADING, *map(section, ops), sep="\n\n")
