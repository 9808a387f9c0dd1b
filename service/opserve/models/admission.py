"""Decides in the server whether a model that loads may become a version. docs/validation.md has the rules.

These rules are for new uploads alone, so whatever is stored keeps loading.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opserve.codecs.signature import Signature
from opserve.errors import InvalidModel, Problem, invalid_model
from opserve.ipc.messages import Checks
from opserve.models.signatures import signature_changes

RTOL, ATOL = 1e-3, 1e-5  # wide enough for FP32 against a library that computes in FP64

_ALWAYS_REFUSED = {"cannot_run", "checks_failed"}
_FELT_BY_CALLERS = {
    "attribute_size",
    "example_failed",
    "ops_not_reloaded",
    "shape_inference",
    "signature_changed",
    "trial_failed",
    "unsupported_datatype",
}
_LISTED = 10  # changes or rows in one message

Checked = Mapping[str, Any]  # the report on a model's checks


@dataclass(frozen=True)
class Terms:
    """What one upload or validation asks for."""

    strict: bool = False
    force: bool = False
    checks: Checks | None = None


FORCE_ADVICE = "; --force overrides this"


class Refused(InvalidModel):
    """The model loads, but may not serve. `checked` is the report on its checks, if it had any."""

    def __init__(self, problems: Iterable[Problem], checked: Checked | None) -> None:
        problems = list(problems)
        first = next(at for at, problem in enumerate(problems) if problem.severity == "error")
        message = f"{problems[first].message} Nothing was stored{FORCE_ADVICE}."
        problems[first] = replace(problems[first], message=message)
        super().__init__(invalid_model(problems).message, problems=problems)
        self.checked = checked

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | ({"checks": self.checked} if self.checked else {})


def judge(
    warnings: Iterable[Problem], terms: Terms, checked: Checked | None, also: Collection[str] = ()
) -> list[Problem]:
    """The same findings, with those that refuse the model as errors. `also` has further such codes."""
    felt = _FELT_BY_CALLERS
    if checked and checked["passed"]:  # real input has shown what made-up input could not
        felt = felt - {"trial_failed"}

    def judged(warning: Problem) -> Problem:
        if warning.code in (*_ALWAYS_REFUSED, *also):
            return replace(warning, severity="error")
        if terms.strict and warning.code in felt:
            return replace(
                warning, severity="error", message=f"{warning.message} With strict, this is refused."
            )
        return warning

    return list(warnings if terms.force else map(judged, warnings))


def is_refused(problems: Iterable[Problem]) -> bool:
    return any(problem.severity == "error" for problem in problems)


def signature_warnings(number: int, default: Signature, new: Signature) -> list[Problem]:
    if not (changes := signature_changes(default, new)):
        return []
    more = f", and {len(changes) - _LISTED} more" if changes[_LISTED:] else ""
    message = (
        f"The inputs or outputs differ from those of version {number}, the default at upload: "
        f"{'; '.join(changes[:_LISTED])}{more}. Prepare its callers, or upload under another name."
    )
    return [Problem("warning", "signature_changed", message)]


def checks_warnings(checked: Checked) -> list[Problem]:
    if checked["passed"]:
        return []
    sentences = [f"{checked['differing']:,} of {checked['rows']:,} rows differ from the checks."]
    sentences += map(describe_difference, checked["differences"][:_LISTED])
    if (worst := checked["worst"]) and worst["error"]:
        sentences.append(f"The worst error is {describe_error(worst)}.")
    if all("message" in difference for difference in checked["differences"]):
        sentences.append("Make the checks fit the model's inputs and outputs, or correct the export.")
    else:
        sentences.append("Correct the export, or allow more with --rtol, --atol or --min-agreement.")
    return [Problem("warning", "checks_failed", " ".join(sentences))]


def describe_difference(difference: Mapping[str, Any]) -> str:
    if "message" in difference:
        return f"{difference['place']}: {difference['message']}"
    expected, actual = (_show(difference[side]) for side in ("expected", "actual"))
    place = f"{difference['place']}, row {difference['row']}"
    return f"{place}: {difference['output']!r} is {actual}, not {expected}."


def describe_error(worst: Mapping[str, Any]) -> str:
    place = worst["place"].replace("Line ", "line ", 1).replace("Item ", "item ", 1)
    return f"{float(worst['error']):.3g}, in {worst['output']!r} at {place}, row {worst['row']}"


def _show(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else repr(value)
