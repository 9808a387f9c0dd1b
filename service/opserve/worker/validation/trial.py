"""Makes a model's first runs in a worker, to learn if it works, what it costs, and if it can be batched."""

import time
from dataclasses import dataclass, replace

import onnx

from opserve.batching.analysis import analyse_rows
from opserve.batching.tied_inputs import tied_inputs
from opserve.codecs._compiled import size_in_bytes
from opserve.codecs.codec import PLAIN
from opserve.codecs.signature import Signature
from opserve.codecs.values import Values
from opserve.errors import OpserveError, Problem
from opserve.graph.catalogue import STANDARD_DOMAINS
from opserve.graph.operators import canonical_domain
from opserve.graph.traversal import all_nodes
from opserve.ipc.merging import Verdict
from opserve.ipc.messages import LoadModel
from opserve.worker.probes.padding import PaddingProbe
from opserve.worker.probes.rows import await_requests, probe
from opserve.worker.probes.solos import Solo
from opserve.worker.runtime_errors import explain_run_failure, known_cause
from opserve.worker.session import Session
from opserve.worker.validation.samples import Categories, Sampler, Unsuitable

_SLOW_RUN_SECONDS = 0.5  # a dozen such runs would hold up every start


@dataclass
class Trial:
    verdict: Verdict
    warnings: list[Problem]
    run_seconds: float = 0
    run_bytes: int = 0


def read_graph(job: LoadModel, model: onnx.ModelProto, signature: Signature) -> Verdict:
    """The verdict before any run."""
    if job.batching == "off":
        return Verdict(False, "Batching is turned off in the model's settings.")
    rows = analyse_rows(model)
    verdict = Verdict(rows.independent, rows.reason, rows.node, rows.batched_inputs, rows.shared_outputs)
    if rows.independent:
        verdict = replace(verdict, tied_inputs=tied_inputs(model.graph, rows.batched_inputs))
    if job.batching == "auto":
        return replace(verdict, is_plain=_is_plain(model))
    free = (p.name for p in signature.inputs if not p.optional and p.shape and type(p.shape[0]) is not int)
    if not (batched := rows.batched_inputs or frozenset(free)):
        return verdict
    doubt = "" if rows.independent else f" Without it: {rows.reason}"
    reason = f"Batching is turned on in the model's settings, so answers are not compared.{doubt}"
    return replace(verdict, enabled=True, reason=reason, batched_inputs=batched)


def _is_plain(model: onnx.ModelProto) -> bool:
    """The runtime's quantised kernels may round to 8 bits for one row and not for several."""
    functions = {(function.domain, function.name) for function in model.functions}
    nodes = (node for node in all_nodes(model) if (node.domain, node.op_type) not in functions)
    return all(
        canonical_domain(node.domain) in STANDARD_DOMAINS and node.op_type != "DequantizeLinear"
        for node in nodes
    )


def try_out(
    job: LoadModel, session: Session, signature: Signature, verdict: Verdict, categories: Categories
) -> Trial:
    trial = Trial(verdict, [])
    sampler = Sampler(signature, verdict.batched_inputs, categories)
    example = _run_example(job, session, signature, trial)
    first = example or _run_made_up(job, session, sampler, trial)
    if not verdict.enabled:
        return trial
    if first is None or job.gentle or trial.run_seconds > _SLOW_RUN_SECONDS:
        trial.verdict = await_requests(verdict) if job.batching == "auto" else verdict
        return trial
    try:
        if job.batching == "auto":
            trial.verdict = probe(session, verdict, sampler, first, example is not None)
        trial.verdict = PaddingProbe(job, session, signature).run(trial.verdict, [first.inputs], sampler)
    except Unsuitable:
        if trial.verdict is verdict and job.batching == "auto":
            trial.verdict = await_requests(verdict)
    return trial


def _run_example(job: LoadModel, session: Session, signature: Signature, trial: Trial) -> Solo | None:
    if job.example is None:
        return None
    try:
        inputs = PLAIN.decode(job.interface(signature).compiled, job.example, None, None)[0]
        return _timed_run(session, inputs, trial)
    except OpserveError as error:
        message = f"This version does not take the example setting; correct one of the two. {error.message}"
        trial.warnings.append(Problem("warning", "example_failed", message))
    except Exception as error:
        failure = explain_run_failure(error)
        message = f"This version fails on the example setting. {failure.message}"
        trial.warnings.append(Problem("warning", "example_failed", message, failure.node, failure.op))
    return None


def _run_made_up(job: LoadModel, session: Session, sampler: Sampler, trial: Trial) -> Solo | None:
    warning = None
    for scale in (0,) if job.gentle else (1, 0):
        try:
            return _timed_run(session, sampler.make_up(scale=scale), trial)
        except (Unsuitable, OpserveError) as error:
            warning = Problem("warning", "trial_skipped", f"There was no trial run: {error}")
        except Exception as error:
            cause, failure = known_cause(error), explain_run_failure(error)
            if cause and cause[0] == "out_of_memory" and not scale:
                raise MemoryError from None
            remedy = "the example setting supplies real input"
            message = f"The trial run failed on made-up input; {remedy}. {failure.message}"
            warning = Problem("warning", "trial_failed", message, failure.node, failure.op)
    trial.warnings += [warning] if warning else []
    return None


def _timed_run(session: Session, inputs: Values, trial: Trial) -> Solo:
    times: list[float] = []
    # The first run also sets things up, and a tiny model takes several more to warm the caches.
    while sum(times) < (0.05 if len(times) < 3 else 0.002) and len(times) < 20:
        started = time.perf_counter()
        outputs = session.run(inputs)
        times.append(time.perf_counter() - started)
    trial.run_seconds, trial.run_bytes = min(times), size_in_bytes(inputs)
    return Solo(inputs, outputs)
