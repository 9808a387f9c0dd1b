"""Defines `opserve pull`, which builds a model from the hub in the user's process, and uploads it."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from opserve.cli.options import DEFAULT_URL, Json, Token, Url, show_problems, show_result
from opserve.cli.remote import describe_upload, upload_bar
from opserve.client import Client
from opserve.hub.choices import Choices, Pooling, Task
from opserve.hub.names import default_name
from opserve.store.names import check_model_name

_ROUTES = {"embedding": "/v1/embeddings", "rerank": "/v1/rerank"}


def pull(
    repository: Annotated[
        str, typer.Argument(metavar="REPO", help="A model on the Hugging Face hub, or a folder.")
    ],
    name: Annotated[
        str | None, typer.Option(help="The model's name; by default the last part of REPO.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, a tag or a commit.")] = None,
    file: Annotated[str | None, typer.Option(help="The ONNX file in the repository.")] = None,
    task: Annotated[Task | None, typer.Option(help="By default, what its files say.")] = None,
    pooling: Annotated[Pooling | None, typer.Option(help="How tokens become one embedding.")] = None,
    normalize: Annotated[
        bool | None, typer.Option(help="Scale embeddings to length 1.", show_default=False)
    ] = None,
    max_length: Annotated[int | None, typer.Option(min=8, help="The tokens at which a text is cut.")] = None,
    activate: Annotated[bool, typer.Option(help="Make it the default version.")] = True,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Serve a model from the Hugging Face hub, with its tokenizer or image decoding inside."""
    from opserve.hub.building import build  # it brings onnx, which --help need not wait for

    check_model_name(name := name or default_name(repository))
    with Client(url, token) as client, tempfile.TemporaryDirectory(prefix="opserve-pull-") as folder:
        client.models()  # so that a server that is not there costs no download
        built = build(repository, Choices(revision, file, task, pooling, normalize, max_length), Path(folder))
        with upload_bar() as advance:
            served = client.upload(name, Path(folder, "model.onnx"), activate=activate, progress=advance)
    show_problems(served["problems"], err=True)
    show_result(
        as_json,
        served | {"notes": built.notes},
        [*describe_upload(served, activate), *built.notes, _how_to_call(served)],
    )


def _how_to_call(served: dict[str, Any]) -> str:
    route = _ROUTES.get(served["task"], f"/models/{served['name']}/infer")
    inputs = ", ".join(port["name"] for port in served["inputs"] if not port.get("optional"))
    return f"Task: {served['task'] or 'none'}. It takes {inputs} at POST {route}."
