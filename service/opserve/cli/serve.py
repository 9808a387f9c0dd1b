"""Defines `opserve serve`, whose process becomes the server. Its flags are the fields of ServerSettings."""

import inspect
import os
import signal
import sys
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from opserve.cli.unused_imports import skip_unused_imports
from opserve.errors import BadRequest
from opserve.extras import need
from opserve.settings import ServerSettings
from opserve.supervisor.fork_client import ForkClient
from opserve.system.logs import configure_logging

_METAVARS = {"models": "DIR", "ops": "PATH", "pull": "REPO", "allowed_hosts": "NAME", "store": "DIR|URL"}


def serve(**flags: Any) -> None:
    """Serve models. Every flag is also a variable: --max-loaded is OPSERVE_MAX_LOADED."""
    settings = read_settings(**flags)
    configure_logging(settings.log_format, settings.log_level)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # until uvicorn takes over
    fork_client = ForkClient()  # it imports the runtime while this process imports the server
    # FastAPI imports OpenTelemetry, which raises if this names a format that is not installed.
    os.environ.pop("OTEL_PROPAGATORS", None)
    skip_unused_imports()
    from opserve.http.server import run

    run(settings, fork_client, [] if settings.grpc_port is None else [_grpc_transport()])


def _grpc_transport() -> Any:
    # The server forks only to run another program, and gRPC would stop all its threads for that.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    return need("opserve.grpc.server", "grpc", "--grpc-port").serve_grpc


def read_settings(**flags: Any) -> ServerSettings:
    if hosts := flags.get("allowed_hosts"):
        flags["allowed_hosts"] = ",".join(hosts)
    try:
        return ServerSettings(**{name: value for name, value in flags.items() if value not in (None, [])})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        message = f"--{name.replace('_', '-')} (OPSERVE_{name.upper()}) is not valid: {fault['msg']}."
        raise BadRequest(message) from None


def _as_flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """A setting's flag. It is None unless given, so that the variable or the setting's default applies."""
    kind: Any = field.annotation
    shown = "" if field.default_factory or not field.default else f" Default: {str(field.default).lower()}."
    option = typer.Option(help=f"{field.description}{shown}", show_default=False, metavar=_METAVARS.get(name))
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_FLAGS = [_as_flag(name, field) for name, field in ServerSettings.model_fields.items() if field.description]
serve.__signature__ = inspect.Signature(_FLAGS)  # type: ignore[attr-defined]
serve.__annotations__ = {flag.name: flag.annotation for flag in _FLAGS}
