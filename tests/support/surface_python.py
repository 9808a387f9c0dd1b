"""The public surface that shows without a server: exports, commands, variables, Ray and error codes."""

import ctypes
import dataclasses
import importlib
import inspect
import os
import re
import sys
from pathlib import Path
from unittest import mock

import pydantic
import typer

import opserve
import opserve.cli
import opserve_ops
from opserve.http.error_codes import ERROR_CODES
from opserve.settings import ServerSettings

# Python adds these, or they serve its own machinery.
_NOT_INTERFACE = {"__init__", "__repr__", "__dir__", "__setattr__", "__delattr__", "__replace__"}


def python_facts():
    for module in (opserve, opserve_ops):
        yield from _exports(module)
    yield from _ray()
    yield from _commands()
    yield from _server_variables()
    yield from _ops_library()
    for code, entry in ERROR_CODES.items():
        yield from (f"code {code} appears as {place}" for place in entry.places)


def _exports(module):
    for name in module.__all__:
        subject, value = f"python {module.__name__}.{name}", getattr(module, name)
        yield subject
        if name != "Ref":  # only a Graph makes one
            yield from _arguments(subject, inspect.signature(value).parameters.values())
        if inspect.isclass(value):
            yield from _members(subject, value)


def _members(subject, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("opserve")]
    names = {name for base in own for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    if issubclass(kind, Exception):
        names |= set(vars(kind("message")))
        yield f"{subject} has the code {kind.code}"
        yield from (f"{subject} is a {base.__name__}" for base in kind.__mro__[1:-2])
    for name in names - _NOT_INTERFACE:
        member = getattr(kind, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        if not name.startswith("_"):
            yield f"{subject}.{name}"
            if is_method:
                yield f"{subject}.{name} is a {'class method' if inspect.ismethod(member) else 'method'}"
                parameters = list(inspect.signature(member).parameters.values())
                yield from _arguments(f"{subject}.{name}", parameters[inspect.isfunction(member) :])
        elif is_method and name.endswith("__"):
            yield f"{subject}.{name}"


def _arguments(subject, parameters):
    for position, p in enumerate(parameters):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{subject} takes " + (
                f"*args from {position}" if p.kind is p.VAR_POSITIONAL else "**kwargs"
            )
            continue
        if p.kind is not p.KEYWORD_ONLY:
            yield f"{subject} takes {p.name} at {position}"
        if p.kind is not p.POSITIONAL_ONLY:
            yield f"{subject} takes {p.name} by name"
        if p.default is p.empty:
            yield f"{subject} requires {p.name}"


def _ray():
    """Ray is an extra, and checking the arguments needs none of it."""
    ray = sys.modules.get("ray")
    sys.modules["ray"] = mock.MagicMock()
    try:
        module = importlib.import_module("opserve.ray_serve")
    finally:
        sys.modules.pop("opserve.ray_serve", None)
        sys.modules.pop("ray")
        sys.modules.update({"ray": ray} if ray else {})
    yield from _exports(module)
    module.app({"store": "s3://bucket"})  # raises if another argument has become required
    try:
        module.app({"?": 1})
    except opserve.BadRequest as error:
        names = re.findall(r"\w+", error.message.partition("the arguments are")[2])
        yield from (f"ray takes {name}" for name in names)


def _commands():
    with (
        mock.patch.object(typer.Typer, "__call__", autospec=True) as run,
        mock.patch("sys.argv", ["opserve"]),
    ):
        opserve.cli.main()
    group = typer.main.get_command(run.call_args.args[0])
    yield from _command("command opserve", group)
    for name, command in group.commands.items():
        yield from _command(f"command opserve {name}", command)


def _command(subject, command):
    yield subject
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for p in command.params:
        if p in arguments:
            label = f"argument {arguments.index(p)}"
            yield f"{subject} takes {label}"
        else:
            label = max(p.opts, key=len)
            value = "" if p.is_flag else " VALUE"
            yield from (f"{subject} takes {flag}{value}" for flag in (*p.opts, *p.secondary_opts))
            yield from (f"{subject} {label} is also {flag}" for flag in p.opts if flag != label)
        if p.required:
            yield f"{subject} requires {label}"
        if p.multiple or p.nargs == -1:
            yield f"{subject} {label} repeats"
        usage, _ = p.get_help_record(typer.Context(command)) or ("", "")
        for choices in re.findall(r"[a-z]+(?:\|[a-z]+)+", usage):
            yield from (f"{subject} {label} may be {choice}" for choice in choices.split("|"))
        for variable in [p.envvar] if isinstance(p.envvar, str) else p.envvar or ():
            yield f"{subject} {label} reads {variable}"


def _server_variables():
    """A variable counts if setting it changes the settings or is refused."""
    with mock.patch.dict(os.environ, clear=True):
        defaults = ServerSettings()
    for name in ServerSettings.model_fields:
        variable = f"OPSERVE_{name.upper()}"
        with mock.patch.dict(os.environ, {variable: "4093"}, clear=True):
            try:
                is_read = ServerSettings() != defaults
            except pydantic.ValidationError:
                is_read = True
        if is_read:
            yield f"variable {variable} of the server"


def _ops_library():
    library = Path(opserve_ops.library_path())
    if hasattr(ctypes.CDLL(str(library)), "RegisterCustomOps"):
        yield "library exports RegisterCustomOps"
    if (library.parent / "include/opserve/op.h").is_file():
        yield "library has include/opserve/op.h"
    # Seeing these take effect needs a certain processor or driver, so their names are looked for.
    for file in (library, *Path(opserve_ops.__file__).parent.rglob("*.py")):
        for name in re.findall(rb'(OPSERVE_[A-Z_]+)["\0]', file.read_bytes()):
            yield f"variable {name.decode()} of the ops"
