"""Says why a text is not JSON, and how to mend it, for every reader of JSON in every process.

Nothing here runs for a text that parses.
"""

import json
import re

_FENCE = ("a Markdown code fence", "keep only the JSON between the lines of ```")
_TRAILING_COMMA = ("a comma before a closing bracket", "remove it")
# (what stands where the parser stopped, what that is, the remedy)
_SLIPS = (
    (r"`|~~~", *_FENCE),
    (r"//|/\*|#", "a comment", "remove it, since JSON has no comments"),
    (r",\s*[\]}]", *_TRAILING_COMMA),
    (r"['\u2018\u2019\u201c\u201d]", "a single or curly quote", 'use the plain double quote (")'),
    (r"(True|False|None)\b", "a word of Python's", "write true, false or null"),
)


def explain_json_error(subject: str, error: ValueError | RecursionError, *, first_line: int = 1) -> str:
    """The message for what `json.loads` raised. `subject` starts it, as in "The spec" or a file's name.

    `first_line` is for a text that is part of a file, such as one of JSON Lines.
    """
    match error:
        case json.JSONDecodeError() if not error.doc.strip():
            return f"{subject} is empty: check that the JSON was saved, and that this is the right file."
        case json.JSONDecodeError():
            place = _place(error.doc, error.pos, first_line)
            reason = _slip(error, first_line) or f"{error.msg.removesuffix(' at').lower()} at {place}"
        case UnicodeDecodeError():
            line = first_line + error.object.count(b"\n", 0, error.start)
            reason = f"line {line} is not UTF-8 text, the encoding to save it in"
        case UnicodeEncodeError():
            reason = "a string holds half of a surrogate pair"
        case RecursionError():
            reason = "it is nested too deeply"
        case _:
            reason = "a number has too many digits"
    return f"{subject} is not valid JSON: {reason}."


def explain_slip(start: bytes) -> str | None:
    """The message for a body that the compiled reader refused, if its start has a well-known slip."""
    try:
        json.loads(start.decode("utf-8-sig", "replace"))
    except json.JSONDecodeError as error:
        if _slip(error, 1):
            return explain_json_error("The body", error)
    except (ValueError, RecursionError):
        pass
    return None


def _slip(error: json.JSONDecodeError, first_line: int) -> str | None:
    """What people and chat programs write that looks like JSON, and is not."""
    text, at = error.doc, error.pos
    before = text[:at].rstrip()
    if not before and "```" in text and not text.startswith(("//", "/*"), at):  # after a heading or prose
        at, found = text.index("```"), [_FENCE]
    elif before.endswith(",") and text.startswith(("]", "}"), at):  # Python before 3.13 stops past the comma
        at, found = len(before) - 1, [_TRAILING_COMMA]
    else:
        found = [(what, remedy) for pattern, what, remedy in _SLIPS if re.compile(pattern).match(text, at)]
    return next(
        (f"it has {what} at {_place(text, at, first_line)}; {remedy}" for what, remedy in found), None
    )


def _place(text: str, at: int, first_line: int) -> str:
    line, column = first_line + text.count("\n", 0, at), at - text.rfind("\n", 0, at)
    return f"line {line}, column {column}"
