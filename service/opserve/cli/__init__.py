"""The `opserve` command. It runs in the user's process, which `opserve serve` turns into the server."""

import importlib
import sys

# Each command, and the module that has a function of that name. Only the one that is asked for is imported.
_COMMANDS = {
    "serve": "serve",
    "validate": "offline",
    "build": "offline",
    "ops": "offline",
    "upload": "remote",
    "infer": "remote",
    "timings": "timings",
    "bench": "bench",
}


def main() -> None:
    import typer

    from opserve.cli.options import show_error, show_version
    from opserve.errors import OpserveError

    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(show_version)
    for name in [name for name in sys.argv[1:2] if name in _COMMANDS] or _COMMANDS:
        app.command(name)(getattr(importlib.import_module(f"opserve.cli.{_COMMANDS[name]}"), name))
    try:
        app()
    except OpserveError as error:
        show_error(error)
        sys.exit(1)
