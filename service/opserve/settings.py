"""Declares the server's settings, which are its flags and OPSERVE_* variables, and those of one model."""

import contextlib
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import orjson
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from opserve.errors import BadRequest, Problem
from opserve.system.machine import usable_cores, usable_memory

DEFAULT_PORT = 8000
MAX_INSTANCES = 64

_EXAMPLES: dict[int | str, str] = {"shadow": '; write it as {"version": 4, "share": 0.1}'}

_OF_THE_WORKER = (
    *("batching", "padding_mask", "instances", "threads", "memory_mb", "example"),
    *("providers", "provider_options", "names_providers"),
)

Fields = TypeVar("Fields", bound=BaseModel)


def _split_on_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


_Several = BeforeValidator(_split_on_commas)
# The runtime takes a provider's options as text, and its own Python interface converts them like this.
_AsText = BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)


class ServerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_default=True, protected_namespaces=())

    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(
        default=DEFAULT_PORT, ge=0, le=65535, description="The port to listen on; 0 takes a free one."
    )
    grpc_port: int | None = Field(
        default=None, ge=0, le=65535, description="Also serve gRPC, on this port; 0 takes a free one."
    )
    store: str = Field(
        default="opserve-store", description="Where uploads are kept: a folder, or s3://bucket/prefix."
    )
    models: Annotated[list[Path], _Several] = Field(
        default=[], description="A read-only folder of models. Repeatable."
    )
    model_name: str | None = Field(
        default=None, description="The name for a --models folder that is itself one model."
    )
    pull: Annotated[list[str], _Several] = Field(
        default=[],
        description="A model on the Hugging Face hub, to pull unless the store has it. Repeatable.",
    )
    ops: Annotated[list[str], _Several] = Field(
        default=[], description="A Python file, module or shared library of custom ops. Repeatable."
    )
    allow_kernels: bool = Field(
        default=False, description="Accept models with OpenCL kernels, which are native code."
    )
    allowed_hosts: Annotated[list[str], _Several] = Field(
        default=[],
        description="A host name, such as a proxy's, that requests and web pages may use. Repeatable.",
    )
    tokens: Path | None = Field(
        default=None, description="A TOML file of named tokens, each with a role and its models."
    )
    threads: int = Field(
        default_factory=usable_cores,
        ge=1,
        description="Cores for one model; by default, all that are allowed.",
    )
    max_loaded: int = Field(
        default_factory=lambda: min(256, max(4, usable_memory() >> 27)),
        ge=1,
        description="Versions that stay loaded; by default one for each 128 MiB of memory, up to 256.",
    )
    max_memory_mb: int = Field(
        default_factory=lambda: usable_memory() >> 20,
        ge=1,
        description="Memory for the server and all its workers, in MiB; by default, all that is allowed.",
    )
    idle_unload_s: float = Field(
        default=300, gt=0, description="Idle time that unloads a version other than the default."
    )
    max_body_mb: int = Field(default=128, ge=1, le=4096, description="The largest inference request, in MiB.")
    max_upload_mb: int = Field(default=8192, ge=1, description="The largest upload, in MiB.")
    max_connections: int = Field(default=4096, ge=1, description="Open connections; further ones get 503.")
    client_timeout_s: float = Field(
        default=30, gt=0, description="How long a client may stall in a request or reply."
    )
    load_timeout_s: float = Field(
        default=120, gt=0, description="Time to load or build a model. A trial run gets an eighth of it."
    )
    shutdown_delay_s: float = Field(
        default=0,
        ge=0,
        description="How long to go on accepting requests after SIGTERM, for a load balancer to notice.",
    )
    replica: str = Field(default_factory=socket.gethostname, description="This server's name in statistics.")
    log_format: Literal["text", "json"] = Field(default="text", description="How log lines are written.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="debug logs every request; info, those that fail or change something."
    )
    sample_timings: bool = Field(default=True, description="Profile a sample of runs, op by op.")
    direct_inference: bool = Field(
        default=True, description="Answer inference on the connection, without an ASGI task."
    )

    # No flags for these: a command line is visible to every user of the machine.
    admin_token: SecretStr | None = None
    api_token: SecretStr | None = None

    @model_validator(mode="before")
    @classmethod
    def _add_variables(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """In any case of letters, and unless empty. pydantic-settings would take 1.5 MB to do the same."""
        variables = {name.lower(): value for name, value in os.environ.items() if value}
        found = {name: value for name in cls.model_fields if (value := variables.get(f"opserve_{name}"))}
        return {**found, **given}

    @field_validator("port", "grpc_port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: Any, about: ValidationInfo) -> Any:
        """Kubernetes sets OPSERVE_PORT=tcp://... wherever there is a Service named opserve."""
        is_link = isinstance(port, str) and "://" in port
        return cls.model_fields[str(about.field_name)].default if is_link else port

    @field_validator("admin_token", "api_token", mode="before")
    @classmethod
    def _strip(cls, token: Any) -> Any:
        """A secret made with `echo` ends in a newline, which no header can carry."""
        return (token.strip() or None) if isinstance(token, str) else token


class Shadow(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    version: int = Field(ge=0, lt=10**18, description="The candidate.")
    share: int | float = Field(default=1, ge=0, le=1, description="Of the default version's requests.")


class ModelSettings(BaseModel):
    """They belong to a model's name. null means that the server chooses."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    default_version: int | None = Field(
        default=None, ge=0, description="What a request without a version gets."
    )
    strict: bool = Field(
        default=False, description="Refuse an upload with a warning that callers would feel."
    )
    pinned: bool = Field(default=False, description="No upload becomes the default version.")
    traffic: dict[str, Annotated[int | float, Field(ge=0, le=1e9)]] | None = Field(
        default=None, description="Weights by version, for requests that name none."
    )
    shadow: Shadow | None = Field(default=None, description="Also run a share on a version, and compare.")
    batching: Literal["auto", "on", "off"] = Field(
        default="auto", description="Whether requests are merged: auto, on or off."
    )
    max_batch_rows: int | None = Field(default=None, ge=1, le=2**31, description="Rows in one run.")
    max_delay_ms: int | float = Field(
        default=0, ge=0, le=60_000, description="How long a batch may wait to fill."
    )
    padding_mask: str | Literal[False] | None = Field(
        default=None, description="The input that allows padding."
    )
    max_queue: int = Field(default=1024, ge=1, le=2**31, description="Requests that may wait.")
    queue_timeout_ms: int | float | None = Field(
        default=None, gt=0, le=2**31, description="How long a request may wait for its run to begin."
    )
    timeout_ms: int = Field(
        default=60_000, ge=1, le=2**31, description="The deadline for queue and run together."
    )
    instances: int | None = Field(default=None, ge=1, le=MAX_INSTANCES, description="Runs at once.")
    threads: int | None = Field(default=None, ge=1, le=1024, description="Threads for each run.")
    memory_mb: int | None = Field(
        default=None, ge=1, le=2**31, description="The worker's memory limit, in MiB."
    )
    providers: list[str] = Field(
        default=["CPUExecutionProvider"], min_length=1, description="In order of preference."
    )
    provider_options: dict[str, dict[str, Annotated[str, _AsText]]] | None = Field(
        default=None, description="By provider, the options that the runtime passes to it."
    )
    labels: dict[str, list[str]] | None = Field(default=None, description="Class names by output.")
    columns: dict[str, Annotated[list[str], Field(min_length=1)]] | None = Field(
        default=None, description="By matrix input, the fields of a record that make it up."
    )
    fill: dict[str, Any] | None = Field(default=None, description="By field, its value if null or absent.")
    example: dict[str, Any] | None = Field(
        default=None, description="A valid /infer body, for trial runs and probes."
    )

    @field_validator("example", "fill")
    @classmethod
    def _check_writable(cls, example: Any) -> Any:
        try:
            orjson.dumps([[[example]]])  # as deep as a reply holds it
        except TypeError:
            raise ValueError("it has an integer beyond 64 bits, or is nested too deeply") from None
        return example

    @field_validator("traffic")
    @classmethod
    def _check_weights(cls, traffic: dict[str, float] | None) -> Any:
        is_version = re.compile(r"0|[1-9][0-9]{0,17}").fullmatch
        if traffic is not None and not (all(map(is_version, traffic)) and any(traffic.values())):
            raise ValueError('give weights by version, not all 0, as in {"3": 90, "4": 10}')
        return traffic

    @property
    def names_providers(self) -> bool:
        """Then they win over the GPUs of a Triton configuration, even if they name only the CPU."""
        return "providers" in self.model_fields_set

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) is True and self.names_providers == other.names_providers

    @property
    def rollout(self) -> dict[int, str]:
        """The versions that `traffic` and `shadow` name, each with that setting."""
        named = {self.shadow.version: "shadow"} if self.shadow else {}
        return named | dict.fromkeys(map(int, self.traffic or ()), "traffic")

    @classmethod
    def understood(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A newer server on the same store may have written keys or values that this one lacks."""
        kept = {}
        for key, value in stored.items():
            with contextlib.suppress(ValidationError):
                cls.model_validate({key: value})
                kept[key] = value
        return kept

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            faults = {
                str(fault["loc"][0]): fault["msg"].removeprefix("Value error, ")
                + _EXAMPLES.get(fault["loc"][0], "")
                for fault in reversed(error.errors())
            }
        known = ", ".join(cls.model_fields)
        messages = [
            f"Setting {key!r} is not valid: {fault}."
            if key in cls.model_fields
            else f"Setting {key[:80]!r} is unknown; the settings are {known}."
            for key, fault in reversed(faults.items())
        ]
        problems = [Problem("error", "invalid_setting", message) for message in messages]
        raise BadRequest(messages[0], code="invalid_settings", problems=problems)

    def same_worker(self, other: Self) -> bool:
        """Whether a worker that was started with `other` serves these settings too."""
        return all(getattr(self, key) == getattr(other, key) for key in _OF_THE_WORKER)


def validated(kind: type[Fields], given: Mapping[str, Any]) -> Fields:
    """The fields of a request's body, in which null stands for the default."""
    try:
        return kind.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
    field, *inner = fault["loc"]
    if fault["type"] == "extra_forbidden":
        raise BadRequest(
            f"The field {str(field)[:80]!r} is unknown; the fields are {', '.join(kind.model_fields)}."
        )
    if fault["type"] == "missing":
        raise BadRequest(f"The field {field!r} is missing; /docs describes the body.")
    place = f"Item {inner[0]} of the field" if inner and isinstance(inner[0], int) else "The field"
    raise BadRequest(f"{place} {field!r} is not valid: {fault['msg']}.")
