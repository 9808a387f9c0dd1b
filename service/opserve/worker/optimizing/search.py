"""Runs one optimisation in a worker, from the original to a result that other examples have judged."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opserve.ipc.merging import DEFAULT_MASK
from opserve.ipc.messages import NOT_FOUND, Optimize
from opserve.optimize import (
    batch_axis,
    dead_nodes,
    image_normalize,
    mean_pool,
    shared_scales,
    softmax_top_k,
    transformers,
)
from opserve.worker.optimizing.candidates import Candidate, Workspace
from opserve.worker.optimizing.examples import read_examples
from opserve.worker.optimizing.measures import Measures
from opserve.worker.optimizing.quantizing import Tolerance, quantize
from opserve.worker.optimizing.steps import Steps

_EXACT_REWRITES = {
    "dead nodes": dead_nodes.rewrite,
    "batch axis": batch_axis.rewrite,
    "mean pooling": mean_pool.rewrite,
    "softmax with top-k": softmax_top_k.rewrite,
    "image normalisation": image_normalize.rewrite,
    "attention fusion": transformers.fuse_attention,
    "layer normalisation and GELU fusion": transformers.fuse_layers,
}
_NICENESS = 10  # live requests come first
_BATCHED_ROWS = 256  # of the judging examples, which are also run together
_OWN_ERROR = "The original's own quantisation is coarser, and its error is part of that difference"
_QUANTISABLE = (
    " INT8 takes FP32 convolutions and dense layers of the main graph, whose weights are not also listed as "
    "inputs; export the model so."
)
_LOOSEN = "allow more with max_error or min_agreement (--max-error, --min-agreement), or ask for exact"


def optimize(job: Optimize, scratch: Path, report: Callable[[str], None]) -> dict[str, Any]:
    """Gives the report. If that has no `reason`, the result is in the job's folder."""
    os.nice(_NICENESS)
    logging.getLogger().setLevel(logging.ERROR)  # the runtime's tools warn of each pattern that they miss
    workspace = Workspace(job.model, scratch, report)
    workspace.begin("Running the examples")
    original = Candidate(workspace, job.model.path)
    examples = read_examples(job, original)
    measures = Measures(original, examples, job.labelled, job.model.padding_mask or DEFAULT_MASK)
    workspace.begin("Folding constants")
    steps = Steps(workspace.folded(original), examples, measures)
    original.close()
    found: dict[str, Any] = {"speedup": None, "size_ratio": None, "outputs": []}
    reason = _rewrite(job, steps, found) or _judge(job, original, steps, found)
    if reason is None:
        workspace.begin("Writing the result")
        original.close()
        steps.best.close()
        found["size_ratio"] = round(steps.best.write(job.folder) / original.size_bytes, 3)
    counts = {"choosing": len(examples.choosing), "judging": len(examples.judging)}
    return {
        "precision": job.precision,
        "steps": [step.to_json() for step in steps.record],
        **found,
        "examples": {"source": examples.source, **counts},
        "reason": reason,
    }


def _rewrite(job: Optimize, steps: Steps, found: dict[str, Any]) -> str | None:
    """Gives the reason, if there is no result."""
    is_int8 = job.precision == "int8"
    if is_int8:
        with steps.step("scales by row") as step:
            if restored := steps.rewritten(shared_scales.rewrite):
                steps.move_to(steps.workspace.folded(restored))
                step.kept, step.reason = True, None
    for name, rewrite in _EXACT_REWRITES.items():
        steps.try_rewrite(name, rewrite)
    if is_int8:
        tolerance = Tolerance(job.max_error, job.min_agreement)
        quantized = quantize(steps, tolerance)
        found["layers"] = {"int8": len(quantized.layers), "fp32": quantized.left}
        if quantized.left and not quantized.layers:
            found["outputs"], fault = quantized.outputs, tolerance.fault(quantized.outputs)
            if steps.record[0].kept:
                return (
                    f"With scales by row, {fault}. {_OWN_ERROR}; raise max_error (--max-error) to accept it."
                )
            return f"No layer can be quantised within the tolerance. With all of them, {fault}; {_LOOSEN}."
    if any(step.kept for step in steps.record):
        return None
    if all(step.reason == NOT_FOUND for step in steps.record):
        return "No rewrite applies to this graph." + _QUANTISABLE * is_int8
    return "No rewrite made the model faster on this machine."


def _judge(job: Optimize, original: Candidate, steps: Steps, found: dict[str, Any]) -> str | None:
    """Nothing is chosen again after this, or the judging examples would have chosen too."""
    measures, result, expected = steps.measures, steps.best, steps.examples.judging
    steps.workspace.begin("Judging the result")
    answers = measures.answers(result, expected)
    found["outputs"] = measures.agreement(expected, answers)
    speedup = measures.speedup(original, result)
    found["speedup"] = {key: round(value, 3) for key, value in speedup._asdict().items()}
    unseen = "On examples that had no part in choosing it"
    if job.precision == "exact" and (name := measures.changed_output(expected, answers)):
        return f"{unseen}, the result changes output {name!r} by more than rounding."
    if fault := Tolerance(job.max_error, job.min_agreement).fault(found["outputs"]):
        return f"{unseen}, {fault}; give more examples, {_LOOSEN}."
    if lost := steps.batching_lost(original, result):
        return lost
    if fault := measures.fault_in_batches(result, answers[:_BATCHED_ROWS]):
        return f"{unseen}, {fault}."
    if not steps.is_gain(original, result, speedup):
        return "The result is no faster than the original on this machine."
    return None
