"""Recognises a file that is not an ONNX model, and says what to do with it.

Runs in a worker or the user's process.
"""

import re
from pathlib import Path

from opserve.errors import Problem

_SAMPLE_BYTES = 4096

_PYTORCH = "a PyTorch checkpoint, not an ONNX model: load it in PyTorch and call torch.onnx.export"

# (what the start of the file matches, code, how "The file is ..." goes on); the first match wins.
_KINDS = (
    (
        rb"(\xef\xbb\xbf|\xff\xfe)?(\s\0?)*\Z",
        "empty_file",
        "empty: check the path, and download or export the model again",
    ),
    (
        rb"version https://git-lfs",
        "git_lfs_pointer",
        "a Git LFS pointer, not the model itself: run `git lfs pull` in its repository",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--|\?xml)",
        "web_page",
        "an HTML or XML page, not a model: download the raw file "
        "(on Hugging Face, the link with /resolve/ in place of /blob/)",
    ),
    (rb"PK\x03\x04.*(data\.pkl|constants\.pkl|archive_format)", "other_format", _PYTORCH),
    (rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", "other_format", _PYTORCH),
    (
        rb"PK\x03\x04.{26}metadata\.json.*keras_version|\x89HDF\r\n",
        "other_format",
        "a Keras or HDF5 file, not an ONNX model: convert it with tf2onnx or Keras's export",
    ),
    (
        rb"PK\x03\x04|\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar",
        "archive",
        "an archive, not an ONNX model: unpack it and use the .onnx file inside",
    ),
    (
        rb"\x80[\x02-\x05]",
        "other_format",
        "a Python pickle, not an ONNX model: convert it with skl2onnx or your framework's exporter",
    ),
    (
        rb".{4}\0{4}\{\s*\"",
        "other_format",
        "a safetensors file, which has weights but no graph: export the model with `optimum-cli export onnx`",
    ),
    (rb"GGUF", "other_format", "a GGUF file, not an ONNX model: export the original model to ONNX"),
    (rb".{4}TFL3", "other_format", "a TensorFlow Lite model, not an ONNX model: convert it with tf2onnx"),
    (
        rb".{4}ORTM",
        "other_format",
        "in ONNX Runtime's .ort format, which cannot be examined: use the .onnx file that it was made from",
    ),
    (
        rb"\x08\x01\x12.*(serving_default|tensorflow|\x05serve|Placeholder|AssignVariableOp)",
        "other_format",
        "a TensorFlow SavedModel, not an ONNX model: convert it with tf2onnx",
    ),
    (
        rb"[^\0-\x08]*```",
        "other_format",
        "text with a Markdown code fence, not a binary ONNX model: if it holds a spec, keep only the JSON "
        "between the lines of ```, and send it to PUT /models/NAME/spec or run `opserve build`",
    ),
    (
        rb"(\xef\xbb\xbf)?\s*((//|/\*|#)[^\0-\x08]*\{\s*\"|\{\s*(//|/\*|#))",
        "other_format",
        "JSON with a comment, not a binary ONNX model: if it is a spec, remove the comment, "
        "and send it to PUT /models/NAME/spec or run `opserve build`",
    ),
    (
        rb"(\xef\xbb\xbf)?\s*\{\s*[\"}]",
        "other_format",
        "JSON, not a binary ONNX model: if it is a spec, send it to PUT /models/NAME/spec "
        "or run `opserve build`; if it is an error message, download the model again",
    ),
    (
        rb"(\xef\xbb\xbf)?\s*<?\s*ir_version\s*:",
        "other_format",
        "an ONNX model written as text: read it with onnx.load and save it as a binary .onnx file",
    ),
    (
        # A ModelProto starts with its IR version, then one of its strings, its version or its graph.
        rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]",
        "truncated_model",
        "an ONNX model that is cut short or damaged ({size:,} bytes arrived): "
        "compare its size with the original's, and copy it again unchanged",
    ),
)
_UNKNOWN = "not an ONNX model: use the .onnx file itself"


def identify(path: Path) -> Problem:
    """The problem with a file that did not parse as a model with a graph."""
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
    for pattern, code, description in _KINDS:
        if re.match(pattern, start, re.DOTALL):
            return Problem("error", code, f"The file is {description.format(size=path.stat().st_size)}.")
    return Problem("error", "not_onnx", f"The file is {_UNKNOWN}.")
