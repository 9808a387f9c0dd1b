"""Tells from a model's inputs and outputs which task it serves. Every process can use it."""

from opserve.codecs.signature import Signature

# The text inputs that each takes, and the outputs that it must give.
TASKS = {
    "embedding": ({"text"}, {"embedding"}),
    "rerank": ({"query", "document"}, {"score"}),
    "text-classification": ({"text"}, {"label", "score", "probabilities"}),
    "image-classification": ({"image"}, {"label", "score", "probabilities"}),
}

# Keys of a pulled model's metadata.
ORIGIN = "opserve.origin"  # JSON: the repository, its commit and the file
LABELS = "opserve.labels"  # JSON: the class names by output, which the setting of that name overrides
PROMPT_PREFIX = "opserve.prompt."  # and the prompt's name


def fits(signature: Signature, task: str) -> bool:
    inputs, outputs = TASKS[task]
    needed = [port for port in signature.inputs if not port.optional]
    return (
        {port.name for port in needed} == inputs
        and all(
            (p.kind, p.datatype) == ("tensor", "BYTES") and (p.shape is None or len(p.shape) == 1)
            for p in needed
        )
        and outputs <= {port.name for port in signature.outputs if port.kind == "tensor"}
    )


def task_of(signature: Signature) -> str | None:
    return next((task for task in TASKS if fits(signature, task)), None)
