"""Reduces ONNX Runtime's error messages in a worker to what a client can use, and says who is at fault."""

import os
import re
from collections.abc import Callable
from dataclasses import replace

from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from opserve.errors import BadRequest, OpserveError, Problem

_LONGEST_TEXT = 1000

_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : (?:Load model from .*? failed:)?")
# A failure inside a subgraph repeats this, from the outermost node inwards. A name may hold any character.
_FAILED_NODE = re.compile(
    r".*Non-zero status code returned while running (?P<op>.+?) node\. Name:'(?P<node>.*)' Status Message: ",
    re.DOTALL,
)
_SOURCE_LINE = re.compile(r"(?<!\S)[\w./+-]+\.(?:cc|cpp|cu|h|hpp):\d+:? ")
_BARE_FUNCTION = re.compile(r"(?:\w+|operator\(\)) (?!was false)")
_SIGNATURE_START = re.compile(r"(?:[\w:<>,*&\[\] ]+ )?[*&]?[\w:<>,~ ]*::[\w~<]")
_FAILED_CONDITION = re.compile(r"^.*? was false\. (?=\S)", re.DOTALL)
_NOISE = re.compile(
    r"Exception during (?:initialization|loading): |This is an invalid model\. "
    r"|Invalid model\. |Fatal error: |\[(?:Shape|Type)InferenceError\] |Inference error\(s\): |^ *Error:? "
)
_PATH = re.compile(r"""(?<![\w./-])(?P<root>/[\w.-]{1,255})(?:/[^\s/'"\])]+)*/(?P<file>[^\s/'"\])]+)""")

_OUT_OF_MEMORY = re.compile(r"Failed to allocate memory|bad_alloc|Cannot allocate memory")
_NOT_THE_INPUT = ("out_of_memory", "missing_locale", "no_kernel")
_REMEDIES = (
    (
        re.compile(r"Failed to construct locale with name:\s*([^:\s]+)"),
        "missing_locale",
        "the locale {} is not installed on the server: generate it there (on Debian, install the package "
        "`locales` and run `locale-gen`), use opserve's image, or set the `locale` attribute of "
        "StringNormalizer to C.UTF-8.",
    ),
    (
        re.compile(r"(?:Could not find an implementation|Failed to find kernel) for (\w+)"),
        "no_kernel",
        "it has no kernel for {} with these types: cast them to a common one, such as FP32.",
    ),
    (
        re.compile(r"Unknown Category"),
        "unknown_category",
        "an input holds a category that the model was not trained on: send a known one.",
    ),
)


def run_error(error: Exception, find_unknown: Callable[[], str] = str) -> OpserveError:
    """What the caller of a failed run gets: a 400 if its input may be the cause, and otherwise a 500."""
    if isinstance(error, OpserveError):
        return error
    problem = explain_run_failure(error)
    if problem.code == "unknown_category":
        problem = replace(problem, message=problem.message + find_unknown())
    # The runtime reports a node that refuses its input, such as a Reshape, under any of these statuses.
    at_node = isinstance(error, runtime.Fail | runtime.RuntimeException) and problem.op is not None
    refused = at_node or isinstance(error, runtime.InvalidArgument)
    kind = BadRequest if refused and problem.code not in _NOT_THE_INPUT else OpserveError
    return kind(problem.message, code=problem.code, problems=[problem])


def explain_run_failure(error: Exception) -> Problem:
    """A failed run: the node, its op, and the runtime's reason."""
    node, op, report = _failed_node(error)
    code, reason = known_cause(error) or ("run_failed", plain_text(report))
    place = f"at node '{node}' ({op})" if node else f"at a {op} node" if op else "to run"
    return Problem("error", code, f"The model failed {place}: {reason}", node, op)


def _failed_node(error: Exception) -> tuple[str | None, str | None, str]:
    """The name and op of the innermost node that failed, if one did, and the rest of the report."""
    report = str(error)
    failed = _FAILED_NODE.match(report)
    return (failed["node"] or None, failed["op"], report[failed.end() :]) if failed else (None, None, report)


def known_cause(error: Exception) -> tuple[str, str] | None:
    """A code, and a reason with its remedy, where the runtime's own words would not help."""
    _, _, report = _failed_node(error)
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(report):
        return "out_of_memory", "it needs more memory than its worker may use: raise the `memory_mb` setting."
    for pattern, code, reason in _REMEDIES:
        if found := pattern.search(report):
            return code, reason.format(*found.groups())
    return None


def plain_text(report: str) -> str:
    """One line, without status codes, C++ source locations and signatures, or folders."""
    before, *after = _SOURCE_LINE.split(_STATUS.sub(" ", report))
    text = before + " ".join(_FAILED_CONDITION.sub("", _without_function(part)) for part in after)
    text = " ".join(_PATH.sub(_without_folder, _NOISE.sub("", text)).split())
    if len(text) > _LONGEST_TEXT:
        return text[:_LONGEST_TEXT] + "..."
    return (text or "no reason was given").rstrip(".:, ") + "."


def _without_folder(path: re.Match[str]) -> str:
    """Node and tensor names look like paths too, such as /encoder/layer.0/Add, and stay whole."""
    return path["file"] if os.path.isdir(path["root"]) else path[0]  # noqa: PTH112 - it never raises


def _without_function(text: str) -> str:
    """Drops the function that follows a source location: a bare name, or a whole C++ signature."""
    head = text.partition("(")[0]
    if "::" not in head or not _SIGNATURE_START.match(head):
        return _BARE_FUNCTION.sub("", text, count=1) if _BARE_FUNCTION.match(text) else text
    depth = 0
    for position in range(len(head), len(text)):
        depth += (text[position] in "([") - (text[position] in ")]")
        rest = text[position + 1 :]
        if (
            depth == 0
            and text[position] == " "
            and not rest.startswith(("const ", "const:", "[with ", "mutable"))
        ):
            return rest
    return text
