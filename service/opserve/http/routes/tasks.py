"""Has the server's routes for embeddings in OpenAI's format, and for reranking in Cohere's and Jina's."""

import asyncio
import base64
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import orjson
from fastapi import Request
from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from starlette.responses import Response

from opserve.codecs.tasks import PROMPT_PREFIX, TASKS, fits
from opserve.codecs.values import LARGE_BYTES, Array, Values
from opserve.errors import BadRequest, TooLarge, unknown_model
from opserve.http.bodies import MAX_JSON_BYTES, read_object
from opserve.http.identity import Identity
from opserve.http.progress import until_hang_up
from opserve.http.replies import JsonResponse
from opserve.http.routes.common import Parts, Server, User, json_body, user_routes
from opserve.inference.arrays import Answer, infer
from opserve.models.version import Version
from opserve.settings import validated

MOST_TEXTS = 16_384

_EMBEDDING_EXAMPLE = {"model": "all-MiniLM-L6-v2", "input": ["A cat sat on the mat."]}
_RERANK_EXAMPLE = {
    "model": "ms-marco-MiniLM-L6-v2",
    "query": "Who purrs?",
    "documents": ["Cats purr.", "Dogs bark."],
}
_TOKEN_IDS = (
    "The input holds token ids, and this server takes text; in LangChain, "
    "set check_embedding_ctx_length=False."
)

user = user_routes("Tasks")


class _Body(BaseModel):
    """Other fields, such as `user`, are ignored."""

    model_config = ConfigDict(strict=True, defer_build=True)

    model: str = Field(description="A model's name, or the repository that it was pulled from.")
    truncate: bool = Field(
        default=True,
        validation_alias=AliasChoices("truncate", "truncation"),
        description="With false, a text that is too long is refused instead of cut.",
    )


class _Embeddings(_Body):
    input: list[str] = Field(min_length=1, max_length=MOST_TEXTS, description="One text, or a list.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1)
    prompt_name: str | None = Field(default=None, description="One of the model's prompts, such as query.")


class _Rerank(_Body):
    query: str
    documents: list[str] = Field(max_length=MOST_TEXTS, description='Texts, or objects with a "text".')
    top_n: int | None = Field(default=None, ge=1)
    return_documents: bool = False


@user.post(
    "/v1/embeddings",
    openapi_extra=json_body(_Embeddings.model_json_schema() | {"examples": [_EMBEDDING_EXAMPLE]}),
)
async def embeddings(server: Server, who: User, request: Request) -> Response:
    """For a model that takes `text` and gives `embedding`."""
    given = await read_object(request, '{"model": "NAME", "input": "A text"}')
    if isinstance(texts := given.get("input"), str):
        given["input"] = [texts]
    elif isinstance(texts, list) and texts and isinstance(texts[0], int | list):
        raise BadRequest(_TOKEN_IDS)
    body = validated(_Embeddings, given)
    version = await _find(server, who, body.model, "embedding")
    inputs = {"text": np.array(body.input, object), **_prompt(version, body.prompt_name)}
    for port in version.signature.outputs:
        if port.name == "embedding" and port.shape and isinstance(port.shape[-1], int):
            _check_dimensions(body, port.shape[-1])
    return await _answer(
        server, request, version, body, inputs, "embedding", partial(_embeddings_reply, body)
    )


@user.post("/v2/rerank", include_in_schema=False)  # which Cohere's newer client calls
@user.post(
    "/v1/rerank", openapi_extra=json_body(_Rerank.model_json_schema() | {"examples": [_RERANK_EXAMPLE]})
)
async def rerank(server: Server, who: User, request: Request) -> Response:
    """For a model that takes `query` and `document`, and gives `score`. The best document comes first."""
    given = await read_object(request, '{"model": "NAME", "query": "A question", "documents": ["A text"]}')
    if isinstance(documents := given.get("documents"), list):
        given["documents"] = [each.get("text") if isinstance(each, dict) else each for each in documents]
    body = validated(_Rerank, given)
    version = await _find(server, who, body.model, "rerank")
    if len(body.query) * len(body.documents) > MAX_JSON_BYTES:
        raise TooLarge(
            f"With each document, the query comes to over {MAX_JSON_BYTES >> 20} MiB; shorten it, "
            "or send fewer."
        )
    if not body.documents:
        return JsonResponse(_rerank_reply(body, np.zeros(0), 0))
    inputs = {
        "query": np.full(len(body.documents), body.query, object),
        "document": np.array(body.documents, object),
    }
    return await _answer(server, request, version, body, inputs, "score", partial(_rerank_reply, body))


async def _find(server: Parts, who: Identity, asked: str, task: str) -> Version:
    registry = server.registry
    name = asked
    if asked not in registry.models or not who.sees(asked):
        pulled = (
            model.name
            for model in who.visible(registry.models).values()
            if model.default and (model.default.origin or {}).get("repository") == asked
        )
        name = next(pulled, asked)
    if not who.sees(name):
        raise unknown_model(asked)
    version = await registry.acquire(name, None)
    if not fits(version.signature, task):
        inputs, outputs = (" and ".join(map(repr, sorted(names))) for names in TASKS[task])
        raise BadRequest(
            f"Model {name!r} does not serve the task {task}, "
            f"which takes {inputs} as BYTES [N] and gives {outputs}; "
            f"call it at /models/{name}/infer, or name another.",
            code="wrong_task",
        )
    return version


def _prompt(version: Version, name: str | None) -> Values:
    if name is None:
        return {}
    metadata = version.info.get("metadata", {})
    prompts = {
        key.removeprefix(PROMPT_PREFIX): text
        for key, text in metadata.items()
        if key.startswith(PROMPT_PREFIX)
    }
    if name not in prompts:
        raise BadRequest(f"The model has no prompt {name[:80]!r}; its prompts are {sorted(prompts)}.")
    return {"prompt": np.array(prompts[name], object)} if any(prompts.values()) else {}


async def _answer(
    server: Parts,
    request: Request,
    version: Version,
    body: _Body,
    inputs: Values,
    output: str,
    reply: Callable[[Array, int], Any],
) -> Response:
    tracer = server.inference.tracer
    trace = tracer.begin(dict(request.headers.raw), f"POST {request.scope['path']}") if tracer else None
    work = infer(server.inference, version.name, inputs, outputs=[output], may_cut=body.truncate, trace=trace)
    answer: Answer = await until_hang_up(request.receive, work)
    values, rows = answer.outputs[output], len(next(iter(inputs.values())))
    if (
        values.shape[:1] != (rows,)
        or values.dtype.kind not in "fV"
        or (values.ndim != 2 if output == "embedding" else values.size != rows)
    ):
        raise BadRequest(
            f"Output {output!r} is {values.dtype} {list(values.shape)} for {rows} texts, "
            "which does not fit this route; "
            f"call the model at /models/{version.name}/infer.",
            code="wrong_task",
        )

    def render() -> bytes:
        content = reply(
            np.ascontiguousarray(values, np.float32), sum(answer.tokens.counts) if answer.tokens else 0
        )
        return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)

    content = render() if values.nbytes <= LARGE_BYTES else await asyncio.to_thread(render)
    return Response(
        content, headers={"x-model-version": str(answer.version)}, media_type=JsonResponse.media_type
    )


def _check_dimensions(body: _Embeddings, width: int) -> None:
    if body.dimensions and body.dimensions > width:
        raise BadRequest(f"The model's embeddings have {width} dimensions; ask for no more.")


def _embeddings_reply(body: _Embeddings, vectors: Array, tokens: int) -> dict[str, Any]:
    _check_dimensions(body, vectors.shape[1])
    if body.dimensions and body.dimensions < vectors.shape[1]:
        vectors = _shortened(vectors, body.dimensions)
    # Each is written by itself, so that the event loop gets its turn in between.
    if body.encoding_format == "base64":
        written: list[Any] = [base64.b64encode(row.tobytes()).decode() for row in vectors]
    else:
        written = [orjson.Fragment(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY)) for row in vectors]
    data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)]
    return {
        "object": "list",
        "data": data,
        "model": body.model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _shortened(vectors: Array, width: int) -> Array:
    """A vector of length 1 keeps that length, as OpenAI's do."""
    short = np.ascontiguousarray(vectors[:, :width])
    lengths = np.linalg.norm(short, axis=1, keepdims=True)
    was_unit = np.isclose(np.linalg.norm(vectors, axis=1, keepdims=True), 1, atol=1e-3)
    return np.asarray(short / np.where(was_unit & (lengths > 0), lengths, 1), np.float32)


def _rerank_reply(body: _Rerank, scores: Array, tokens: int) -> dict[str, Any]:
    scores = scores.ravel()
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: body.top_n].tolist()
    ]
    return {"model": body.model, "results": results, "usage": {"total_tokens": tokens}}
