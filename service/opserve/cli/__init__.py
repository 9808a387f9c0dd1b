"""The `opserve` command. It runs in the user's process, which `opserve serve` turns into the server."""

import gc
import importlib
import sys

# Each command, and its module and function. Only the one that is asked for is imported.
_COMMANDS = {
    "serve": "serve.serve",
    "validate": "validate.validate",
    "build": "offline.build",
    "ops": "offline.ops",
    "upload": "remote.upload",
    "pull": "pull.pull",
    "infer": "remote.infer",
    "score": "score.score",
    "inspect": "inspect.inspect",
    "optimize": "optimize.optimize",
    "list": "manage.list_models",
    "show": "manage.show",
    "activate": "manage.activate",
    "settings": "manage.settings",
    "history": "manage.history",
    "download": "manage.download",
    "delete": "manage.delete",
    "reload": "manage.reload",
    "timings": "timings.timings",
    "bench": "bench.bench",
    "token": "tokens.token",
    "verify": "verify.verify",
}


def main() -> None:
    gc.set_threshold(20_000)  # at the usual 700, collections take a tenth of the time of the imports
    import typer

    from opserve.cli.options import Commands, show_error, show_version
    from opserve.errors import OpserveError

    app = typer.Typer(
        cls=Commands,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(show_version)
    for name in [name for name in sys.argv[1:2] if name in _COMMANDS] or _COMMANDS:
        module, function = _COMMANDS[name].split(".")
        app.command(name)(getattr(importlib.import_module(f"opserve.cli.{module}"), function))
    try:
        app()
    except OpserveError as error:
        show_error(error, as_json="--json" in sys.argv)
        sys.exit(1)
