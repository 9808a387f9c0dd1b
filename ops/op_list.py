"""Prints docs/op-list.md from the ops' declarations. It is a script, which `make docs` runs.

Its arguments are more sources of ops, as for --ops.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from opserve_ops import registry
from opserve_ops.declarations import Attribute, Declaration, Parameter

HEADING = """# Custom op list

This page describes the inputs, outputs and attributes of each op that opserve adds to ONNX's. Use one by its
name, like any standard op. For example, this [spec](specs.md) gives the two likeliest of five classes:

```json
{
  "inputs": [{"name": "logits", "datatype": "FP32", "shape": ["N", 5]}],
  "nodes": [{"op": "SoftmaxTopK", "inputs": ["logits"], "outputs": ["p", "classes"], "attributes": {"k": 2}}],
  "outputs": ["p", "classes"]
}
```

An op is rowwise if each row of its outputs depends only on the same row of its inputs, which lets the server
merge requests. [Custom ops](ops.md) shows how to write your own, and `opserve ops` lists every op, including
the standard ones. `python ops/op_list.py > docs/op-list.md` writes this page from the ops' declarations."""
BACK_ENDS = {"cpp": "C++", "python": "Python", "opencl": "OpenCL"}


def section(op: Declaration) -> str:
    def types(parameter: Parameter) -> str:
        like = parameter.type_like
        return ", ".join(parameter.datatypes) if like is None else f"as `{op.inputs[like].name}`"

    rows = [
        *(f"| input | `{p.name}` | {types(p)} | {p.doc} |" for p in op.inputs),
        *(f"| output | `{p.name}` | {types(p)} | {p.doc} |" for p in op.outputs),
        *(f"| attribute | `{a.name}` | {a.kind.lower()}, {default(a)} | {a.doc} |" for a in op.attributes),
    ]
    rowwise = " and is rowwise" if op.rowwise else ""
    facts = f"This {BACK_ENDS[op.backend]} op is in the domain `{op.domain}`{rowwise}."
    table = "\n".join(["| | Name | Type | Notes |", "|---|---|---|---|", *rows])
    return f"## {op.name}\n\n{op.doc}\n\n{facts}\n\n{table}"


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
