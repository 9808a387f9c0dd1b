"""Defines the commands for the daily work on a server's models. They run in the user's process."""

import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from opserve.cli.options import DEFAULT_URL, Json, Name, Token, Url, Version, show_problems, show_result
from opserve.cli.reports import describe_batching, describe_ports, describe_traffic, in_columns
from opserve.client import Client
from opserve.codecs.json_errors import explain_json_error
from opserve.codecs.json_lines import decode_text
from opserve.codecs.tasks import ORIGIN
from opserve.errors import BadRequest

_LONGEST_VALUE = 100


def list_models(as_json: Json = False, url: Url = DEFAULT_URL, token: Token = None) -> None:
    """List a server's models."""
    with Client(url, token) as client:
        models = client.models()
    rows = [
        (
            model["name"],
            model["state"],
            model["default_version"],
            _versions(model["versions"]),
            "on" if model["batching"]["enabled"] else "off",
        )
        for model in models
    ]
    lines = in_columns([("NAME", "STATE", "DEFAULT", "VERSIONS", "BATCHING"), *rows])
    show_result(as_json, {"models": models}, lines if models else ["There are no models."])


def show(
    name: Name, version: Version = None, as_json: Json = False, url: Url = DEFAULT_URL, token: Token = None
) -> None:
    """Describe a model: its versions, where one came from, its inputs and outputs, and its warnings."""
    with Client(url, token) as client:
        model = client.model(name, version)
    facts = [
        ("version", f"{model['version']}, {model['state']}"),
        ("versions", f"{_versions(model['versions'])}; the default is {model['default_version']}"),
        *((key, model.get(key)) for key in ("error", "created", "sha256", "note", "producer", "task")),
        *(
            (key, " ".join(str(part) for part in model[key].values() if part))
            for key in ("origin", "derived_from")
            if model.get(key)
        ),
        *describe_ports(model),
        describe_batching(model),
        *(("op", f"{op['name']}  {op['file']} {op['sha256'][:12]}") for op in model.get("custom_ops", ())),
        *(
            ("metadata", f"{key}: {_short(value)}")
            for key, value in model.get("metadata", {}).items()
            if key != ORIGIN
        ),
    ]
    show_result(as_json, model, in_columns(fact for fact in facts if fact[1]))
    if not as_json:
        show_problems(model.get("warnings", ()))


def activate(
    name: Name,
    version: Annotated[int, typer.Argument(help="The version.", show_default=False)],
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Make a version the default, as for a rollback."""
    with Client(url, token) as client:
        model = client.activate(name, version)
    show_result(
        as_json,
        model,
        [f"{name} version {model['default_version']} is the default.", *describe_traffic(model)],
    )


def settings(
    name: Name,
    changes: Annotated[
        list[str] | None,
        typer.Argument(
            help="KEY=VALUE or KEY=@FILE, in JSON or as a plain word; null restores a default.",
            show_default=False,
        ),
    ] = None,
    before_upload: Annotated[
        bool, typer.Option("--before-upload", help="Accept a name that has no version yet.")
    ] = False,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Show a model's settings, or change some."""
    wanted = dict(map(_read_change, changes or ()))
    if "before_upload" in wanted:
        raise BadRequest("before_upload is no setting; give --before-upload.")
    with Client(url, token) as client:
        model = (
            client.configure(name, before_upload=before_upload, **wanted)
            if wanted or before_upload
            else client.model(name)
        )
    shown = {key: value for key, value in model["settings"].items() if key in wanted or not wanted}
    show_result(as_json, model["settings"], in_columns((key, _short(value)) for key, value in shown.items()))


def history(
    name: Name,
    limit: Annotated[int | None, typer.Option(min=1, help="The most events to show.")] = None,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """List who uploaded, activated, changed or deleted a model, newest first."""
    with Client(url, token) as client:
        events = client.history(name, limit=limit)
    rows = [
        (f"{event['time'][:19]}Z", event["caller"], event["action"], event["version"], _details(event))
        for event in events
    ]
    lines = in_columns([("TIME", "CALLER", "ACTION", "VERSION", "DETAILS"), *rows])
    show_result(as_json, {"events": events}, lines if events else ["Nothing has been changed."])


def download(
    name: Name,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", file_okay=False, help="The folder; by default, the model's name."),
    ] = None,
    version: Version = None,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Write a version's model.onnx, and its external data, into a folder."""
    with Client(url, token) as client:
        try:
            path = client.download(name, output or name, version)
        except OSError as error:
            message = f"{error.filename} cannot be written ({error.strerror}); give another folder after -o."
            raise BadRequest(message) from None
    show_result(as_json, {"path": str(path)}, [f"Wrote {path}."])


def delete(
    name: Name,
    version: Annotated[int | None, typer.Option(help="The version; all of them if left out.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even on a terminal.")] = False,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Delete one version of a model, or the whole model with its settings."""
    what = f"{name}, with all its versions" if version is None else f"{name} version {version}"
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Delete {what}?", abort=True, err=True)
    with Client(url, token) as client:
        client.delete(name, version)
    show_result(as_json, {"name": name, "version": version, "deleted": True}, [f"Deleted {what}."])


def reload(as_json: Json = False, url: Url = DEFAULT_URL, token: Token = None) -> None:
    """Make a server read its --ops files again."""
    with Client(url, token) as client:
        reloaded = client.reload_ops()
    changed = [op["name"] or op["file"] for op in reloaded["ops"] if op["changed"]]
    lines = [f"Reloaded. Changed: {', '.join(changed) or 'no op'}."]
    for each in reloaded["models"]:
        outcome = "has a new worker" if each["switched"] else "keeps its old worker; see the server's log"
        lines.append(f"{each['name']} version {each['version']} {outcome}.")
    show_result(as_json, reloaded, lines)
    raise typer.Exit(0 if all(each["switched"] for each in reloaded["models"]) else 1)


def _read_change(argument: str) -> tuple[str, Any]:
    key, equals, text = argument.partition("=")
    if not equals:
        raise BadRequest(f"{argument[:80]!r} has no value; write it as in strict=true.")
    is_file, source = text.startswith("@"), text[1:] if text.startswith("@") else f"The value of {key}"
    try:
        return key, json.loads(decode_text(source, Path(source).read_bytes()) if is_file else text)
    except OSError as error:
        raise BadRequest(f"{source} cannot be read ({error.strerror}); check the path.") from None
    except (ValueError, RecursionError) as error:
        if is_file or text.lstrip().startswith(("{", "[")):
            raise BadRequest(explain_json_error(source, error)) from None
        if text.lower().endswith(".json"):
            raise BadRequest(f"To read the value from a file, write {key}=@{text}.") from None
        return key, text


def _versions(numbers: Iterable[int]) -> str:
    shown = list(map(str, numbers))
    return ", ".join(shown if len(shown) <= 6 else [shown[0], "...", *shown[-4:]])


def _short(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."


def _details(event: Mapping[str, Any]) -> str:
    match event["action"]:
        case "settings":
            return " ".join(f"{key}={_short(value)}" for key, value in event["changes"].items())
        case "upload":
            marks = ["not activated" * (not event["changes"]), "forced" * event.get("forced", False)]
            return "; ".join(filter(None, [*marks, event.get("note")]))
        case "delete" if event["changes"]:
            return f"version {event['changes']['default_version']} became the default"
    return "all versions" if event["version"] is None else ""
