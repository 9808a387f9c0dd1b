"""Builds a repository into an ordinary model, with its tokenizer or image decoding inside."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx

from opserve.codecs.tasks import ORIGIN
from opserve.errors import InvalidModel
from opserve.graph.model_files import MODEL_FILE
from opserve.graph.problems import Problems
from opserve.graph.spec.convert import read_spec, to_model
from opserve.hub import network
from opserve.hub.choices import Choices, Task
from opserve.hub.embeddings import add_embedding, read_modules
from opserve.hub.images import add_preprocessing, read_preprocessing
from opserve.hub.names import origin_of
from opserve.hub.pipeline import Pipeline
from opserve.hub.repository import Repository, disk_fault, unfit
from opserve.hub.scores import add_labels, add_score, rerank_activation
from opserve.hub.tasks import labels_of, read_task
from opserve.hub.texts import add_tokenizer, read_tokenizing

_RAW = (
    "It is none of the known tasks, so it is served with its raw tensors, and its callers must prepare them."
)


class Built(NamedTuple):
    task: Task
    notes: list[str]  # for the user


class _Recipe(NamedTuple):
    """All that is read before the weights are, so that a missing flag costs no download."""

    write: Callable[[Pipeline], None] | None
    root: str = ""
    notes: tuple[str, ...] = ()


def build(given: str, choices: Choices, folder: Path) -> Built:
    """Writes the model's files into `folder`."""
    try:
        repository = Repository(given, choices.revision)
        file = network.choose_file(repository, choices.file)
        try:
            recipe = _read_recipe(repository, choices, task := read_task(repository, choices), file)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            message = (
                f"A settings file of {given} is not as its library writes it ({error!r:.100}); "
                "save the model again."
            )
            raise unfit(message) from None
        model, file = network.fetch(repository, file, task, recipe.root, folder)
        pipeline = Pipeline(model)
        if recipe.write:
            recipe.write(pipeline)
            model = _joined(pipeline, task)
        origin = {**origin_of(given), "commit": repository.commit, "file": file}
        onnx.helper.set_model_props(
            model,
            {p.key: p.value for p in model.metadata_props} | {ORIGIN: json.dumps(origin)},
        )
        (folder / MODEL_FILE).write_bytes(model.SerializeToString())
    except OSError as error:
        raise disk_fault(error) from None
    return Built(task, [*recipe.notes, *pipeline.notes])


def _read_recipe(repository: Repository, choices: Choices, task: Task, file: str | None) -> _Recipe:
    if task == "raw":
        return _Recipe(None, notes=() if choices.task else (_RAW,))
    if task == "embedding":
        modules = read_modules(repository, choices)
        tokenizing = read_tokenizing(repository, choices, file, modules.root, modules.settings)
        return _Recipe(
            partial(add_embedding, tokenizing=tokenizing, modules=modules), modules.root, tuple(modules.notes)
        )
    if choices.pooling or choices.normalize is not None:
        raise unfit(f"--pooling and --normalize are for embeddings, and the task is {task}; leave them out.")
    repository.path("config.json")  # which says how many scores there are
    config = repository.json("config.json")
    if task == "image-classification":
        front = partial(add_preprocessing, preprocessing=read_preprocessing(repository))
    else:
        tokenizing = read_tokenizing(
            repository, choices, file, settings=repository.json("sentence_bert_config.json")
        )
        names = ("query", "document") if task == "rerank" else ("text",)
        front = partial(
            lambda pipeline: add_tokenizer(pipeline, tokenizing, *map(pipeline.text_input, names))
        )
    if task == "rerank":
        back = partial(add_score, activation=rerank_activation(repository))
    else:
        back = partial(add_labels, labels=labels_of(config), problem=config.get("problem_type"))
    return _Recipe(lambda pipeline: back(pipeline, pipeline.run_network(front(pipeline), ["logits"])))


def _joined(pipeline: Pipeline, task: Task) -> onnx.ModelProto:
    try:
        return to_model(
            read_spec(pipeline.to_spec(), lambda *_: pipeline.network, Problems(keys=())).scope.draft
        )
    except InvalidModel as error:
        cause = error.problems[0].message if error.problems else error.message
        raise unfit(
            f"The network does not fit the task {task}; give `opserve pull` --task raw. {cause}"
        ) from None
