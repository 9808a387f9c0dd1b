"""Checks in the server that the settings which are being changed suit a model's inputs and outputs."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from opserve.codecs._compiled import read_json_tensor
from opserve.codecs.fields import Fields, listed
from opserve.codecs.signature import Signature
from opserve.errors import BadRequest, OpserveError, Problem
from opserve.settings import ModelSettings


def check_settings(
    signature: Signature, problems: Iterable[Problem], settings: ModelSettings, changes: Mapping[str, Any]
) -> None:
    inputs, outputs = ([port.name for port in side] for side in (signature.inputs, signature.outputs))
    mask = changes.get("padding_mask")
    _check_names("padding_mask", [mask] if isinstance(mask, str) else [], "inputs", inputs)
    _check_names("labels", changes.get("labels") or (), "outputs", outputs)
    _check_names("columns", changes.get("columns") or (), "inputs", inputs)
    fields = Fields(signature, settings.columns, settings.fill)
    for name in changes.get("columns") or ():
        if fault := fields.fault(name):
            raise _refusal(fault)
    if fill := changes.get("fill"):
        _check_fill(signature, fields, fill)
    for problem in problems:
        if problem.code == "example_failed" and changes.get("example") is not None:
            raise _refusal(problem.message)


def _check_names(setting: str, given: Iterable[str], side: str, known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise _refusal(f"Setting {setting!r} names {unknown[0][:200]!r}, but the model's {side} are {known}.")


def _check_fill(signature: Signature, fields: Fields, fill: Mapping[str, Any]) -> None:
    for name, value in fill.items():
        if (field := fields.find(name)) is None:
            raise _refusal(f"Setting 'fill' names {name[:200]!r}, but the fields are {listed(fields.names)}.")
        if value is None:
            raise _refusal(f"Setting 'fill' has null for {name!r}; give a value, or \"NaN\" for a float.")
        for port in signature.inputs:
            if field in (*fields.own_field(port.name), *fields.columns_of(port.name)):
                try:
                    read_json_tensor(port, fields.fill_as_json(field))
                except OpserveError as error:
                    raise _refusal(f"Setting 'fill' does not suit {name!r}: {error.message}") from None


def _refusal(message: str) -> BadRequest:
    return BadRequest(message, code="invalid_settings")
