"""Lists every code that the server's errors and problems can have. docs/errors.md is made from it.

Nothing checks a code against it at run time, because a client may meet a newer server.
"""

from typing import Literal, NamedTuple

# The HTTP status of an error, the severity of a problem, or where an error that no reply carries shows.
Place = int | Literal["error", "warning", "client", "start-up", "model state"]


class ErrorCode(NamedTuple):
    places: tuple[Place, ...]
    meaning: str


def _at(*places: Place, means: str) -> ErrorCode:
    return ErrorCode(places, means)


BY_TOPIC: dict[str, dict[str, ErrorCode]] = {
    "Requests": {
        "bad_request": _at(400, means="The request is malformed, in a way that has no code of its own."),
        "invalid_json": _at(400, means="The body is not valid JSON, or not an object."),
        "invalid_inputs": _at(
            400,
            means="An input is missing, unknown or repeated, or the inputs are not listed as the format "
            "asks.",
        ),
        "invalid_outputs": _at(
            400, means="An output is unknown, or the outputs are not listed as the format asks."
        ),
        "invalid_datatype": _at(400, means="An input's `datatype` is not the model's."),
        "invalid_shape": _at(400, means="An input's shape is malformed, or is not one that the model takes."),
        "invalid_tensor": _at(
            400, means="An input's values are missing or malformed, or do not fit its datatype or shape."
        ),
        "unsupported_type": _at(
            400, means="An input or output has a type that this request's format or the runtime cannot carry."
        ),
        "unsupported": _at(
            400,
            means="The request uses a Triton feature that opserve lacks, such as shared memory or sequence "
            "batching.",
        ),
        "wrong_task": _at(400, means="The model's inputs or outputs do not fit [this route](hub.md#tasks)."),
        "text_too_long": _at(
            400, means="A text has more tokens than the model takes, and `truncate` is false."
        ),
        "cancelled": _at(400, means="The caller hung up, so only the log shows it."),
        "unknown_route": _at(404, means="There is no such route."),
        "wrong_method": _at(405, means="The route does not take this method."),
        "too_large": _at(
            413, "error", means="A request, a reply, a model or a spec is over a [limit](security.md#limits)."
        ),
    },
    "Pulling": {
        "unknown_repository": _at(
            "client", "start-up", means="There is no such folder, repository or revision."
        ),
        "gated_repository": _at(
            "client", "start-up", means="The hub wants the model's terms accepted, and a token."
        ),
        "hub_unreachable": _at("client", "start-up", means="The hub did not answer."),
        "unfit_repository": _at(
            "client", "start-up", means="Its files lack something, or need a step that is not supported."
        ),
        "invalid_table": _at(
            "client", means="A file of rows, or one of its rows, cannot be [scored](tables.md#files)."
        ),
        "missing_extra": _at("client", "start-up", means="An optional part of opserve is not installed."),
    },
    "Access": {
        "unauthorized": _at(401, means="The token is missing or wrong."),
        "forbidden": _at(
            403, means="The server does not allow this action, for a reason that has no code of its own."
        ),
        "admin_token_needed": _at(
            403, means="The server has no admin token, and allows this only to local requests."
        ),
        "wrong_role": _at(403, means="The token has the role `infer`, and the route needs `admin`."),
        "other_models": _at(403, means="The change concerns a name that the token's `models` do not cover."),
        "unknown_host": _at(
            403, means="The `Host` header has a name that is not the server's or in `--allowed-hosts`."
        ),
        "foreign_origin": _at(403, means="The request comes from a web page of another origin."),
        "kernels_not_allowed": _at(
            403, means="The model carries OpenCL kernels, and the server lacks `--allow-kernels`."
        ),
    },
    "Runs and load": {
        "run_failed": _at(
            400,
            500,
            "error",
            means="A run failed. It is a 400 if a node refused the input, and the problem then names the "
            "node; it is a 500 if the runtime itself failed.",
        ),
        "unknown_category": _at(
            400, "error", means="An input holds a category that the model was not trained on."
        ),
        "out_of_memory": _at(
            500, "error", means="A run or loading needs more than the `memory_mb` setting allows."
        ),
        "not_enough_memory": _at(
            "error", means="The model would not fit within `--max-memory-mb` even if it were alone."
        ),
        "worker_died": _at(500, means="The worker process ended on this request."),
        "internal_error": _at(500, means="The server failed, and its log has the cause."),
        "not_ready": _at(
            503,
            means="The model is unloaded or could not be loaded, or the server is starting or stopping, "
            "or cannot start a worker.",
        ),
        "queue_full": _at(503, means="The model's queue is full."),
        "overloaded": _at(
            503,
            means="The server has too much work to answer before the deadline, too many connections, or too "
            "many large requests or replies under way; or no memory came free for a load.",
        ),
        "unavailable": _at(
            503, means="The server cannot do this now, for a reason that has no code of its own."
        ),
        "deadline_exceeded": _at(504, means="The deadline passed before the answer was ready."),
    },
    "Names and settings": {
        "not_found": _at(
            404, means="Something that the request needs does not exist, and has no code of its own."
        ),
        "unknown_model": _at(404, "error", means="There is no such model, to call or for a spec to inline."),
        "unknown_version": _at(404, means="The model has no such version."),
        "unknown_file": _at(404, means="The model or the console has no such file."),
        "invalid_name": _at(
            400,
            "error",
            means="A model's name is not allowed, or the name of an input, output, dimension, weight or op "
            "is not UTF-8.",
        ),
        "invalid_file_name": _at(
            400, means="The path of an uploaded file is not a plain relative one, or is too long."
        ),
        "conflict": _at(409, means="The name belongs to a model folder."),
        "name_collision": _at(409, means="The name differs only in case from another model's."),
        "invalid_settings": _at(400, means="A change of settings is refused."),
        "invalid_setting": _at("error", means="One setting is unknown, or its value is not valid."),
        "graph_too_large": _at(413, means="The graph is too large or too tangled to draw."),
    },
    "Model files": {
        "invalid_model": _at(
            400, 422, "error", means="The model or spec is not valid; its problems say why."
        ),
        "empty_file": _at("error", means="The file is empty."),
        "git_lfs_pointer": _at("error", means="The file is a Git LFS pointer, not the model itself."),
        "web_page": _at("error", means="The file is an HTML or XML page, not the model itself."),
        "archive": _at("error", means="The file is an archive, not the model itself."),
        "other_format": _at(
            "error",
            means="The file is PyTorch, pickle, safetensors, Keras, TensorFlow, TensorFlow Lite, GGUF, "
            "`.ort`, JSON, or ONNX as text.",
        ),
        "not_onnx": _at(
            "error", means="The file is not an ONNX model, nor any other kind that opserve recognises."
        ),
        "truncated_model": _at("error", means="The file is cut short or damaged."),
        "missing_opset": _at(
            "error", means="The model names no opset, so its file is probably cut short or damaged."
        ),
        "model_file_too_large": _at(
            "error", means="One ONNX file holds at most 2 GiB, so a larger model needs external data."
        ),
        "unreadable_model": _at(
            "error", means="The file is malformed in a way that stopped the checks themselves."
        ),
        "external_data_missing": _at("error", means="A data file was not sent."),
        "external_data_short": _at("error", means="Not all of a data file was sent."),
        "external_data_outside": _at("error", means="A data file's location is absolute or has `..` in it."),
        "external_data_invalid": _at(
            "error",
            means="A data file's location, offset or length is malformed, or the location is `model.onnx`.",
        ),
    },
    "Loading": {
        "unsupported_ir_version": _at(
            "error", means="The model's IR version is newer than the runtime's; the message has both."
        ),
        "unsupported_opset": _at(
            "error", means="The runtime lacks the opset of the model or spec; the message has both versions."
        ),
        "unknown_op": _at(
            404,
            "error",
            means="Neither the runtime nor `--ops` has the op; the message has the nearest names.",
        ),
        "wrong_opset": _at("error", means="The op was added after the model's opset, or removed before it."),
        "no_kernel": _at(
            500, "error", means="The runtime knows the op, but cannot run it at this opset or for this type."
        ),
        "custom_op_refused": _at(
            "error",
            means="A custom op's attribute is unknown, or its OpenCL kernel is malformed or does not "
            "compile.",
        ),
        "missing_locale": _at(500, "error", means="`StringNormalizer` needs a locale that the server lacks."),
        "unknown_provider": _at("error", means="The `providers` setting names one that this runtime lacks."),
        "provider_failed": _at(
            "error", means="A [provider](accelerators.md) did not start, and the CPU is not listed after it."
        ),
        "provider_fell_back": _at(
            "warning", means="A provider did not start, so the model serves on those listed after it."
        ),
        "gpu_ignored": _at(
            "warning", means="The model does not run on a GPU that its `config.pbtxt` asks for."
        ),
        "session_refused": _at(
            "error",
            means="The runtime refuses the model for any other reason, which is given in its own words.",
        ),
        "load_crashed": _at("error", means="Loading ended the worker."),
        "load_timeout": _at("error", means="Loading took longer than `--load-timeout-s`."),
        "trial_crashed": _at("error", means="A trial run ended the worker, even on input that is all ones."),
        "trial_timeout": _at(
            "error",
            means="A trial run took longer than an eighth of `--load-timeout-s`, even on input that is all "
            "ones.",
        ),
        "checker": _at(
            "warning",
            means="ONNX's checker objects, to unsorted nodes for instance, so other tools may refuse the "
            "model.",
        ),
        "shape_inference": _at(
            "warning",
            "error",
            means="A declared type or shape differs from the inferred one; replies have the real shape.",
        ),
        "unsupported_datatype": _at(
            "warning",
            "error",
            means="An input or output has a type that the protocol cannot carry, such as FLOAT8.",
        ),
        "trial_failed": _at(
            "warning",
            "error",
            means="Made-up input did not suit the model; the `example` setting supplies real input.",
        ),
        "trial_skipped": _at(
            "warning",
            means="No input could be made up for a trial run; the `example` setting supplies real input.",
        ),
    },
    "Replacing a version": {
        "cannot_run": _at(
            "warning", "error", means="Sizes in the graph disagree, so the model fails on every input."
        ),
        "attribute_size": _at(
            "warning",
            "error",
            means="An attribute of an `ai.onnx.ml` op does not fit its input, which gives wrong answers.",
        ),
        "unused_node": _at("warning", means="A node reaches no output."),
        "example_failed": _at(
            "warning", "error", means="The version does not take the `example` setting, or fails on it."
        ),
        "checks_failed": _at("warning", "error", means="Too many rows differ from the expected answers."),
        "invalid_checks": _at(400, means="A file of expected answers is empty or malformed."),
        "version_in_use": _at(
            409,
            means=(
                "The `traffic` or `shadow` setting names the version to be deleted, or the one "
                "that would take over."
            ),
        ),
        "no_shadow": _at(
            404, means="The model has had no [shadow](rollout.md#shadow) since this server started."
        ),
        "split_differs": _at(
            "warning",
            means="A version in the `traffic` setting has other inputs or outputs than the default.",
        ),
        "rollout_broken": _at(
            "warning", means="The `traffic` or `shadow` setting names a version that cannot serve."
        ),
        "unknown_tensor": _at(400, means="A tensor to [inspect](inspect.md) is not in the graph."),
        "examples_needed": _at(400, means="[Optimising](optimize.md) needs real inputs, or more of them."),
        "invalid_examples": _at(400, "error", means="An example for optimising does not fit the model."),
        "signature_changed": _at(
            "warning", "error", means="The inputs or outputs differ from the default version's."
        ),
        "op_changed": _at(
            "warning", "error", means="The loaded code of an op is not what the version was uploaded with."
        ),
        "ops_not_reloaded": _at(
            "warning", "error", means="A file of ops has been edited since the server loaded it."
        ),
        "reload_refused": _at(422, means="The ops were not reloaded, and the old ones keep serving."),
        "op_broken": _at("error", means="A version that works would fail with the reloaded ops."),
    },
    "Specs and the builder": {
        "syntax_error": _at("error", means="The spec is not valid JSON."),
        "unsupported_format": _at("error", means="The spec's `format` is not one that this release reads."),
        "unknown_field": _at("error", means="An object has a field that specs lack."),
        "missing_field": _at("error", means="A required field is missing."),
        "bad_field": _at("error", means="A field has the wrong type, or a value that is not allowed there."),
        "duplicate_name": _at("error", means="A name or a key is defined twice."),
        "unknown_reference": _at("error", means="Nothing in the graph has this name."),
        "cycle": _at(422, "error", means="Nodes depend on each other, or a model inlines itself."),
        "unknown_datatype": _at("error", means="There is no such datatype."),
        "bad_shape": _at("error", means="A shape or one of its dimensions is malformed."),
        "bad_constant": _at("error", means="A constant's data is malformed, or disagrees with its shape."),
        "value_does_not_fit": _at("error", means="A constant has a value that its datatype cannot hold."),
        "unknown_attribute": _at("error", means="The op has no such attribute."),
        "missing_attribute": _at("error", means="A required attribute is missing."),
        "bad_attribute": _at("error", means="An attribute's value is not one that the op takes."),
        "wrong_input_count": _at("error", means="A node has too few or too many inputs."),
        "wrong_output_count": _at("error", means="A node has too few or too many outputs."),
        "missing_input": _at("error", means="A required input of a node or of an inlined model is left out."),
        "missing_output": _at("error", means="The graph has no outputs."),
        "unknown_input": _at("error", means="An inlined model has no such input."),
        "unknown_output": _at("error", means="An inlined model, or the builder's graph, has no such output."),
        "type_mismatch": _at(
            "error", means="A value's type is not the one that its use or its declaration needs."
        ),
        "shape_mismatch": _at("error", means="The op cannot take inputs of these shapes."),
        "opset_mismatch": _at(
            "error",
            means="An inlined model cannot be converted to the spec's opset, or two ops share no opset.",
        ),
        "not_portable": _at("error", means="A compiled op has no valid form in standard ops."),
        "bad_kernel": _at("error", means="The declaration of an OpenCL kernel is malformed."),
        "wrong_graph": _at(
            "error",
            means="The builder was given a reference of another graph, or a subgraph was used as a model.",
        ),
        "too_many_problems": _at(
            "warning", means="Checking stopped at the [limit on problems](specs.md#limits)."
        ),
    },
    "Triton repositories": {
        "invalid_config": _at("model state", means="`config.pbtxt` is malformed."),
        "config_unsupported": _at(
            "model state", means="`config.pbtxt` asks for something that [opserve refuses](triton.md)."
        ),
        "invalid_ensemble": _at(
            "model state",
            means="An [ensemble's](triton.md#ensembles) steps do not join up, or one cannot be used.",
        ),
        "config_mismatch": _at("error", means="`config.pbtxt` disagrees with the model's inputs or outputs."),
    },
    "The store": {
        "store_read_only": _at(403, means="The server may not write to its store."),
        "corrupt_file": _at(500, "error", means="A stored file or log entry is missing or damaged."),
        "disk_full": _at(503, "client", means="The store's disk is full, or that of a pull."),
        "store_unavailable": _at(503, means="The store cannot be reached or used."),
        "store_format": _at(
            503, means="The store, or a model in it, was written in a format that this release does not know."
        ),
        "store_replaced": _at(
            503, means="A model's stored log was removed or replaced while the server ran."
        ),
        "store_too_slow": _at(503, means="Storing the model took hours, so it must be uploaded again."),
        "store_unsuitable": _at(
            503, means="The S3 service ignores `If-None-Match` on writes, which could lose uploads."
        ),
    },
    "The client and the commands": {
        "unreachable": _at("client", means="No server answers."),
        "client_timeout": _at("client", means="The client's `timeout` passed."),
        "http_error": _at("client", means="The reply is not opserve's, such as a proxy's error page."),
        "invalid_ops": _at("start-up", means="A source given to `--ops` could not be loaded."),
        "invalid_tokens": _at("start-up", means="The `--tokens` file is missing or malformed."),
    },
}

ERROR_CODES = {code: entry for codes in BY_TOPIC.values() for code, entry in codes.items()}
