"""Describes a model version for the server's replies, in opserve's own form and in the protocol's."""

from typing import Any

from opserve.codecs.tasks import task_of
from opserve.inference.statistics import STAGES
from opserve.models.model import Model
from opserve.models.rollouts import rollout_warnings
from opserve.models.states import State
from opserve.models.version import Version
from opserve.repository.tensors import ShownTensor
from opserve.store.events import timestamp
from opserve.store.records import StoredVersion
from opserve.supervisor.supervisor import MODEL_FILE

TRITON_STAGES = {
    "queue": "queue",
    "compute_input": "decode",
    "compute_infer": "run",
    "compute_output": "encode",
}
SERVING_STATES = ("ready", "idle")  # an idle version starts on first use
_PUBLIC_STATES = {
    State.IDLE: "idle",
    State.LOADING: "loading",
    State.SERVING: "ready",
    State.RELOADING: "ready",
    State.DRAINING: "idle",
    State.FAILED: "failed",
    State.REMOVED: "idle",
}
_NOT_LOADED = {"enabled": False, "reason": "The model has not been loaded."}


def state_of(model: Model, version: Version | None) -> str:
    return "failed" if version is None else "unloaded" if model.unloaded else _PUBLIC_STATES[version.state]


def error_of(model: Model, version: Version | None) -> str | None:
    return version.failure.error.message if version and version.failure else model.error


def batching_of(version: Version | None) -> dict[str, Any]:
    if version and version.runner:
        return version.runner.scheduler.verdict.to_json()
    return dict(version.info.get("batching", _NOT_LOADED) if version else _NOT_LOADED)


def describe_model(model: Model, version: Version | None, *, brief: bool = False) -> dict[str, Any]:
    """`brief` leaves out the settings and findings that may be long."""
    info, runner = version.info if version else {}, version and version.runner
    default = model.default and model.default.number
    settings = model.settings.model_dump(exclude={"labels", "example"} if brief else None)
    described = {
        "name": model.name,
        "version": version and version.number,
        "default_version": default,
        "versions": sorted(model.versions),
        "state": state_of(model, version),
        "error": error_of(model, version),
        "source": "folder" if model.in_folder else "store",
        "task": task_of(version.signature) if version else None,
        "origin": version and version.origin,
        "inputs": info.get("inputs", []),
        "outputs": info.get("outputs", []),
        "settings": settings | {"default_version": default},
        "batching": batching_of(version),
    }
    if brief:
        return described
    if version and version.failure:
        info = {**info, "problems": [problem.to_json() for problem in version.failure.error.problems]}
    plan = runner.report.plan if runner else None
    worker = plan and {"instances": plan.instances, "threads": plan.threads_each}
    found = {key: value for key, value in info.items() if key not in ("upload_warnings", "forced")}
    provenance = _provenance(version)
    provenance["warnings"] += [warning.to_json() for warning in rollout_warnings(model)]
    return {"problems": [], **found, **described, "worker": worker, **provenance}


def _provenance(version: Version | None) -> dict[str, Any]:
    """Where the version came from. What its upload recorded wins over what its last load found."""
    info = version.info if version else {}
    stored = version.source.info if version and isinstance(version.source, StoredVersion) else {}
    hashes = {file.path: file.sha256 for file in version.files.stored} if version else {}
    warnings = [*info.get("problems", ()), *stored.get("upload_warnings", ())]
    return {
        "created": timestamp(created) if version and (created := version.files.created) else None,
        "sha256": hashes.pop(MODEL_FILE, None),
        "data_sha256": hashes,
        "note": stored.get("note"),
        "derived_from": stored.get("derived_from"),
        "optimization": stored.get("optimization"),
        "labels": version.labels if version else {},
        "metadata": info.get("metadata", {}),
        "custom_ops": stored.get("custom_ops", info.get("custom_ops", [])),
        "warnings": warnings + [change.to_json() for change in (version.op_changes if version else ())],
    }


def openai_model(model: Model) -> dict[str, Any]:
    created = model.default and model.default.files.created
    return {"id": model.name, "object": "model", "created": int(created or 0), "owned_by": "opserve"}


def platform_of(version: Version) -> str:
    return "ensemble" if version.triton and version.triton.steps else "onnxruntime_onnx"


def oip_metadata(model: Model, version: Version) -> dict[str, Any]:
    tensors = version.tensors
    return {
        "name": model.name,
        "versions": [str(number) for number in sorted(model.versions)],
        "platform": platform_of(version),
        "inputs": [_oip_tensor(tensor) for tensor in tensors.inputs],
        "outputs": [_oip_tensor(tensor) for tensor in tensors.outputs],
    }


def oip_statistics(version: Version, replica: str) -> dict[str, Any]:
    statistics = version.statistics
    seconds = dict(zip(STAGES, statistics.stage_seconds.tolist(), strict=True))

    def spent(count: int, total: float) -> dict[str, int]:
        return {"count": count, "ns": int(total * 1e9)}

    return {
        "name": version.name,
        "version": str(version.number),
        "replica": replica,
        "last_inference": statistics.last_success_ms,
        "inference_count": statistics.rows,
        "execution_count": statistics.batch_counts.total(),
        "inference_stats": {
            "success": spent(statistics.successes, sum(seconds.values())),
            "fail": spent(statistics.failures.total(), statistics.failed_seconds),
            **{theirs: spent(statistics.successes, seconds[ours]) for theirs, ours in TRITON_STAGES.items()},
            "cache_hit": spent(0, 0),
            "cache_miss": spent(0, 0),
        },
        "batch_stats": [
            {
                "batch_size": rows,
                "compute_input": spent(count, 0),
                "compute_infer": spent(count, statistics.batch_seconds[rows]),
                "compute_output": spent(count, 0),
            }
            for rows, count in sorted(statistics.batch_counts.items())
        ],
    }


def _oip_tensor(tensor: ShownTensor) -> dict[str, Any]:
    port = tensor.port
    described: dict[str, Any] = {"name": port.name, "datatype": port.datatype, "shape": tensor.shape}
    return described | {"optional": True} if port.optional else described
