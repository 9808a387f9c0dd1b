"""Parses the Markdown of ops' docs for the console, which builds elements and never takes markup.

A tree is a string, or a list of a tag and its children. Runs in a worker.
"""

import inspect
import re
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table")
_KEPT = {"p", "ul", "ol", "li", "em", "strong", "table", "thead", "tbody", "tr", "th", "td", "blockquote"}


def with_trees(op: dict[str, Any]) -> dict[str, Any]:
    for part in (op, *op["inputs"], *op["outputs"], *op["attributes"]):
        text = re.sub(r"<br ?/?>", "  \n", inspect.cleandoc(part["doc"] or ""))
        part["doc_tree"] = _children(SyntaxTreeNode(_PARSER.parse(text)))
    return op


def _children(node: SyntaxTreeNode) -> list[Any]:
    return [tree for child in node.children for tree in _trees(child)]


def _trees(node: SyntaxTreeNode) -> list[Any]:
    before = node.previous_sibling
    match node.type:
        case "text":
            return [node.content]
        case "code_inline" | "fence" | "code_block":
            return [["code" if node.type == "code_inline" else "pre", node.content.rstrip("\n")]]
        case "softbreak" | "hardbreak":  # these docs lay out formulas by lines
            return [" ", ["br"]]
        case "heading":
            return [["h4", *_children(node)]]
        case "link":
            return [*_children(node), *([] if node.markup == "autolink" else [f" ({node.attrs['href']})"])]
        case "em" | "strong" if before and before.type == "text" and before.content[-1:].strip():
            return [node.markup, *_children(node), node.markup]  # a product, as in a*b*c
    return [[node.tag, *_children(node)]] if node.type != "inline" and node.tag in _KEPT else _children(node)
