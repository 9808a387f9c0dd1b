"""Writes the reply of /config: Triton's completed configuration, as the server really runs the model.

Triton gives every plain field, with its default, and clients rely on that. They also act on the mere
presence of a message such as `sequence_batching`, so unused ones are left out.
"""

from collections.abc import Mapping
from typing import Any

from opserve.http.descriptions import batching_of, platform_of
from opserve.models.version import Version
from opserve.repository.tensors import ShownTensor
from opserve.settings import ModelSettings

_Message = dict[str, Any]

_UNCAPPED_BATCH_SIZE = 1024  # clients need a number, though any batch is accepted
_GPU_PROVIDERS = ("CUDA", "Tensorrt", "NvTensorRT", "ROCM", "MIGraphX")
_MODEL: _Message = {
    "runtime": "",
    "batch_input": [],
    "batch_output": [],
    "cc_model_filenames": {},
    "metric_tags": {},
    "parameters": {},
    "model_warmup": [],
}
_TENSOR = {"is_shape_tensor": False, "is_non_linear_format_io": False}
_INPUT = {**_TENSOR, "format": "FORMAT_NONE", "allow_ragged_batch": False}
_OUTPUT = {**_TENSOR, "label_filename": ""}
_GROUP: _Message = {"secondary_devices": [], "profile": [], "passive": False, "host_policy": ""}
_OPTIMIZATION = {
    "priority": "PRIORITY_DEFAULT",
    "input_pinned_memory": {"enable": True},
    "output_pinned_memory": {"enable": True},
    "gather_kernel_buffer_threshold": 0,
    "eager_batching": False,
}
_BATCHER: _Message = {
    "preserve_ordering": False,
    "priority_levels": 0,
    "default_priority_level": 0,
    "priority_queue_policy": {},
}
_QUEUE_POLICY = {
    "timeout_action": "REJECT",
    "default_timeout_microseconds": 0,
    "allow_timeout_override": False,
    "max_queue_size": 0,
}


def triton_config(version: Version) -> _Message:
    given, tensors, settings = (
        version.triton.document if version.triton else {},
        version.tensors,
        version.settings,
    )
    has_rows = tensors.has_batch_axis
    limit = (
        (given.get("max_batch_size") or settings.max_batch_rows or _UNCAPPED_BATCH_SIZE) if has_rows else 0
    )
    inputs, outputs = ({each["name"]: each for each in given.get(side, ())} for side in ("input", "output"))
    config = {
        "name": version.name,
        "platform": platform_of(version),
        "backend": "onnxruntime",
        "version_policy": _version_policy(version),
        "max_batch_size": limit,
        "input": [
            _tensor(each, has_rows, _INPUT, inputs) | {"optional": each.port.optional}
            for each in tensors.inputs
        ],
        "output": [_tensor(each, has_rows, _OUTPUT, outputs) for each in tensors.outputs],
        "instance_group": _instance_groups(version, given.get("instance_group", [])),
        "default_model_filename": given.get("default_model_filename") or "model.onnx",
        "optimization": _OPTIMIZATION | given.get("optimization", {}),
    }
    if "ensemble_scheduling" in given:  # to Triton's clients it has no back end, instances or batcher
        config |= {"backend": "", "instance_group": [], "default_model_filename": ""}
        config["ensemble_scheduling"] = {"step": _steps(version, given["ensemble_scheduling"]["step"])}
    elif "dynamic_batching" in given or (has_rows and batching_of(version)["enabled"]):
        config["dynamic_batching"] = _dynamic_batching(given.get("dynamic_batching", {}), settings, limit)
    if "model_transaction_policy" in given:
        config["model_transaction_policy"] = {"decoupled": False}
    return config | {key: value for key, value in {**_MODEL, **given}.items() if key not in config}


def _tensor(
    tensor: ShownTensor, has_rows: bool, defaults: Mapping[str, Any], given: Mapping[str, _Message]
) -> _Message:
    port = tensor.port
    described: _Message = {
        "name": port.name,
        "data_type": "TYPE_" + port.datatype.replace("BYTES", "STRING"),
        "dims": tensor.shape[has_rows:],
    }
    if tensor.reshape is not None:
        described["reshape"] = {"shape": tensor.reshape[has_rows:]}
    return described | {key: given.get(port.name, {}).get(key, value) for key, value in defaults.items()}


def _steps(version: Version, given: list[_Message]) -> list[_Message]:
    """With the versions that are built in. For -1, perf_analyzer would look for a member that has run."""
    defaults = {
        name: files.number
        for (name, number), files in version.files.inlined.items()
        if files and number is None
    }
    return [
        step | {"model_version": defaults.get(step["model_name"], -1)}
        if step.get("model_version", -1) < 0
        else step
        for step in given
    ]


def _version_policy(version: Version) -> _Message:
    if version.triton is None:
        return {"all": {}}
    policy = version.triton.document.get("version_policy", {})
    if "all" in policy or "specific" in policy:
        return dict(policy)
    return {"latest": {"num_versions": 1} | policy.get("latest", {})}


def _instance_groups(version: Version, given: list[_Message]) -> list[_Message]:
    """The config's groups while their counts hold, and on the device that is in use."""
    settings = version.settings
    running = version.runner.report.plan.instances if version.runner else settings.instances or 1
    groups = [
        (group.get("name") or f"{version.name}_{index}", group.get("count", 0))
        for index, group in enumerate(given)
    ]
    if sum(count for _, count in groups) != running:
        groups = [(groups[0][0] if groups else version.name, running)]
    provider = next((each["name"] for each in version.info.get("providers", ())), settings.providers[0])
    kind, gpus = (
        ("KIND_GPU", [_gpu_of(version, provider)])
        if provider.startswith(_GPU_PROVIDERS)
        else ("KIND_CPU", [])
    )
    return [{"name": name, "kind": kind, "count": count, "gpus": gpus, **_GROUP} for name, count in groups]


def _gpu_of(version: Version, provider: str) -> int:
    settings = version.settings
    chosen = (settings.provider_options or {}).get(provider, {}).get("device_id", "")
    return int(chosen) if chosen.isdecimal() else (*version.gpus_with(settings), 0)[0]


def _dynamic_batching(given: _Message, settings: ModelSettings, limit: int) -> _Message:
    """A stored setting wins over the config, here too."""
    batcher = {"preferred_batch_size": [limit] if limit else [], **_BATCHER, **given}
    batcher["max_queue_delay_microseconds"] = round(settings.max_delay_ms * 1000)
    in_force: _Message = {}
    if "max_queue" in settings.model_fields_set:
        in_force["max_queue_size"] = settings.max_queue
    if wait := settings.queue_timeout_ms:
        in_force |= {"timeout_action": "REJECT", "default_timeout_microseconds": round(wait * 1000)}
    if in_force or "default_queue_policy" in given:
        batcher["default_queue_policy"] = _QUEUE_POLICY | given.get("default_queue_policy", {}) | in_force
    return batcher
