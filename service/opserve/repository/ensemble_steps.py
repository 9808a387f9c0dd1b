"""Reads the steps of a Triton ensemble, and checks that its tensors join up. Runs in the server."""

import graphlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opserve.errors import InvalidModel


@dataclass(frozen=True)
class Step:
    """Both maps give the ensemble's name for each of the model's tensors."""

    number: int  # from 1, in the config's order
    model: str
    version: int | None  # None: the default one
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]

    def __str__(self) -> str:
        return f"step {self.number} ({self.model[:140]!r})"


def read_steps(document: dict[str, Any]) -> tuple[Step, ...]:
    """In an order in which they can run. It also turns the document's maps into dicts, as JSON has them."""
    described = document["ensemble_scheduling"].get("step", [])
    for step in described:
        for field in ("input_map", "output_map"):
            step[field] = {pair.get("key", ""): pair.get("value", "") for pair in step.get(field, ())}
    steps = [_step(number, step) for number, step in enumerate(described, 1)]
    inputs, outputs = (
        [each.get("name", "") for each in document.get(side, ())] for side in ("input", "output")
    )
    if not (steps and inputs and outputs):
        raise ensemble_fault("The ensemble needs an input, an output and a step: add them to config.pbtxt")
    makers = _makers(steps, inputs)
    for name in (name for name in outputs if name not in makers):
        raise ensemble_fault(f"No step gives the ensemble's output {name!r}: name it in an output_map")
    return _in_order(steps, inputs, makers)


def ensemble_fault(message: str) -> InvalidModel:
    return InvalidModel(f"{message}.", code="invalid_ensemble")


def _step(number: int, described: Mapping[str, Any]) -> Step:
    version = described.get("model_version", -1)
    step = Step(
        number,
        described.get("model_name", ""),
        version if version >= 0 else None,
        described["input_map"],
        described["output_map"],
    )
    if not (step.model and step.outputs):
        raise ensemble_fault(f"The ensemble's {step} needs a model_name and an output_map: add them")
    return step


def _makers(steps: Sequence[Step], inputs: Collection[str]) -> dict[str, Step]:
    makers: dict[str, Step] = {}
    for step in steps:
        for name in step.outputs.values():
            if name in inputs or name in makers:
                other = makers.get(name, "its input")
                raise ensemble_fault(f"The ensemble's {step} and {other} both give {name!r}: rename one")
            makers[name] = step
    return makers


def _in_order(steps: Sequence[Step], inputs: Collection[str], makers: Mapping[str, Step]) -> tuple[Step, ...]:
    before = {}
    for step in steps:
        needed = [name for name in step.inputs.values() if name not in inputs]
        for name in (name for name in needed if name not in makers):
            raise ensemble_fault(
                f"The ensemble's {step} reads {name!r}, which is no input and no step's output: "
                "correct its input_map"
            )
        before[step.number] = [makers[name].number for name in needed]
    try:
        return tuple(steps[number - 1] for number in graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError as error:
        cycle = " to ".join(str(steps[number - 1]) for number in error.args[1])
        raise ensemble_fault(f"The ensemble has a cycle, from {cycle}: correct an input_map") from None
