"""Converts a repository's safetensors to ONNX with PyTorch's exporter, and its tokenizer with transformers.

transformers sees a private folder with only the settings, vocabularies and safetensors, so that no code or
pickle of the repository can be loaded.
"""

import contextlib
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import onnx

from opserve.errors import OpserveError
from opserve.extras import need
from opserve.graph.model_files import MODEL_FILE, read_model
from opserve.hub.choices import Task
from opserve.hub.repository import Repository, unfit
from opserve.hub.tasks import architecture

_CLASSES = {
    "embedding": "AutoModel",
    "rerank": "AutoModelForSequenceClassification",
    "text-classification": "AutoModelForSequenceClassification",
    "image-classification": "AutoModelForImageClassification",
}
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
_VOCABULARIES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
)
# What would make transformers fetch or run something else.
_UNSAFE_KEYS = ("auto_map", "transformers_weights", "_attn_implementation_internal", "quantization_config")
_LONGEST_CAUSE = 200


def export(repository: Repository, root: str, task: Task, folder: Path) -> tuple[onnx.ModelProto, str]:
    """Gives the model, whose weights are in `folder`, and the file that it was made from."""
    weights = _files(repository, root, _WEIGHTS)
    if not weights or f"{root}config.json" not in repository.files:
        raise unfit(
            f"{repository.name} has neither an ONNX file nor model.safetensors with a config.json, "
            "and pickled weights "
            "are never loaded; convert it yourself, and use `opserve upload`."
        )
    purpose = f"{repository.name} has no ONNX file, and converting it"
    torch, transformers, _ = (
        need(name, "export", purpose) for name in ("torch", "transformers", "onnxscript")
    )
    with (
        _visible(repository, root, weights) as source,
        _explained(f"{repository.name} could not be converted"),
    ):
        model = _load(transformers, torch, source, task)
        inputs, axes = _example(torch, model, _image_size(repository, model))

        class Tensors(torch.nn.Module):  # type: ignore[name-defined,misc]
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *values: Any) -> Any:
                return self.model(**dict(zip(inputs, values, strict=True)))[0]

        with torch.no_grad():
            output = next(iter(model(**inputs).keys()))
        torch.onnx.export(
            *(Tensors().eval(), tuple(inputs.values()), folder / MODEL_FILE),
            input_names=list(inputs),
            output_names=[output],
            dynamic_shapes=(tuple(axes for _ in inputs),),
            external_data=True,
            verbose=False,
        )
    exported = read_model(folder / MODEL_FILE)
    for part in (*exported.graph.node, *exported.graph.input, *exported.graph.value_info, exported.graph):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    return exported, weights[-1]


def convert_tokenizer(repository: Repository, root: str) -> str:
    """The text of a tokenizer.json, for a repository from before that format."""
    transformers = need("transformers", "export", f"{repository.name} has no tokenizer.json, and making one")
    files = _files(repository, root, _VOCABULARIES)
    if all(file.endswith(".json") and "vocab" not in file for file in files):
        raise unfit(
            f"{repository.name} has no tokenizer; add its tokenizer.json, or give `opserve pull` --task raw."
        )
    with (
        _visible(repository, root, files) as source,
        _explained(f"The tokenizer of {repository.name} could not be converted"),
    ):
        return str(
            transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False
            ).backend_tokenizer.to_str()
        )


def _files(repository: Repository, root: str, patterns: tuple[str, ...]) -> list[str]:
    names = (file.removeprefix(root) for file in repository.files if file.startswith(root))
    return [
        root + name for name in names if "/" not in name and any(map(PurePosixPath(name).match, patterns))
    ]


@contextlib.contextmanager
def _visible(repository: Repository, root: str, files: list[str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="opserve-export-") as folder:
        for file in {*files, f"{root}config.json"}:
            target = Path(folder, file.removeprefix(root))
            if file.endswith("config.json"):
                target.write_text(
                    json.dumps({k: v for k, v in repository.json(file).items() if k not in _UNSAFE_KEYS})
                )
            else:
                target.symlink_to(repository.path(file).resolve())
        yield Path(folder)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """These libraries remark at length on what does not concern the user."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        if isinstance(error, OpserveError) or getattr(error, "errno", None):
            raise
        cause = (str(error.__cause__ or error).strip().splitlines() or [type(error).__name__])[0][
            :_LONGEST_CAUSE
        ]
        raise unfit(
            f"{what} ({cause}); export it yourself, and pull the folder with its .onnx file."
        ) from None
    finally:
        logging.disable(logging.NOTSET)


def _load(transformers: Any, torch: Any, source: Path, task: Task) -> Any:
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    config.use_cache = False
    name = _CLASSES.get(task) or architecture(config.to_dict()) or "AutoModel"
    if task == "embedding" and config.is_encoder_decoder:
        name = "AutoModelForTextEncoding"
    model, loading = getattr(transformers, name).from_pretrained(
        source,
        config=config,
        use_safetensors=True,
        trust_remote_code=False,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    if missing := sorted(
        key for key in loading["missing_keys"] if task != "embedding" or "pooler" not in key
    ):
        raise unfit(
            f"The model has no weights for {missing[0]}, so it was not trained for {task}; check --task."
        )
    return model.eval()


def _image_size(repository: Repository, model: Any) -> tuple[int, int] | None:
    if model.main_input_name != "pixel_values":
        return None
    from opserve.hub.images import read_preprocessing

    decoding = read_preprocessing(repository).decoding
    return decoding["height"], decoding["width"]


def _example(
    torch: Any, model: Any, image_size: tuple[int, int] | None
) -> tuple[dict[str, Any], dict[int, str]]:
    """Two rows, one of them padded, so that the exporter takes no short cut."""
    if image_size:
        return {"pixel_values": torch.zeros(2, 3, *image_size)}, {0: "batch"}
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    inputs = {"input_ids": 5 * mask, "attention_mask": mask}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = 0 * mask
    return inputs, {0: "batch", 1: "tokens"}
