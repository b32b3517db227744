"""The command table. Only the module of the command that runs is imported, so start-up stays short."""

import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from ..kernels.errors import TilepickError

# Name: ("module:attribute", summary). The attribute is a function, or a typer.Typer of subcommands.
COMMANDS = {
    "up": ("up:up", "Run the service and a local daemon, and tune a starter workload."),
    "serve": ("serve:serve", "Run the service alone."),
    "daemon": ("daemon:daemon", "Profile queued problems on this node's devices."),
    "tune": ("tune:tune", "Tune a workload now, here or through the service."),
    "select": ("select:select", "Show the best instance for a problem."),
    "instances": ("instances:instances", "List instances with their traits."),
    "build": ("build:build", "Precompile a bundle, and carry results into this release."),
    "bench": ("bench:bench", "Time our winner beside the vendor library and the floor."),
    "import": ("import_:import_", "Read other tools' results, or a whole database."),
    "export": ("export:export", "Write results for other tools, or the whole database."),
    "coverage": ("coverage:coverage", "Rank what is unmeasured or stale by GPU time at stake."),
    "evaluate": ("evaluate:evaluate", "Score selection on held-out shapes."),
    "codegen": ("codegen:codegen", "Generate a C++ selector and launcher."),
    "status": ("status:status", "Show the devices, the queue and the workers."),
    "jobs": ("jobs:app", "List and cancel tuning jobs."),
    "prune": ("prune:prune", "Delete measurements that later ones have replaced."),
    "tokens": ("tokens:app", "Create, list and revoke access tokens."),
    "snapshots": ("snapshots:app", "Keep, compare, promote and delete named snapshots."),
    "regressions": ("snapshots:regressions", "Compare the results under two toolchains."),
    "revoke": ("revoke:revoke", "Stop serving an instance, or all that a node reported."),
    "bars": ("bars:bars", "List or lift what nodes have claimed against instances."),
    "doctor": ("doctor:doctor", "Check this machine's drivers, compilers and kernels."),
}

# Which extra brings each optional module.
EXTRAS = {
    **dict.fromkeys(("fastapi", "fastapi_swagger", "starlette", "uvicorn", "prometheus_client"), "server"),
    **dict.fromkeys(("alembic", "sqlalchemy", "jinja2", "pygal"), "server"),
    "psycopg": "postgres",
    "ziglang": "compiler",
    "cuda": "cuda",
    "hip": "hip",
}


def make_app(chosen: str | None) -> typer.Typer:
    """The app, in which every command but the chosen one is only a line of help."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name, (place, summary) in COMMANDS.items():
        module, _, attribute = place.partition(":")
        command = getattr(import_module(f".{module}", __package__), attribute) if name == chosen else _not_loaded
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, short_help=summary, no_args_is_help=True)
        else:
            app.command(name, short_help=summary)(command)
    return app


def _not_loaded() -> None:
    raise AssertionError("the chosen command is always loaded")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("tilepick"))
        raise typer.Exit


def _root(
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """Find the fastest verified kernel instance for each problem on each GPU."""


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
        _trim_start_up()
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    try:
        make_app(chosen)(arguments, prog_name="tilepick")
    except (TilepickError, OSError) as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        extra = EXTRAS.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        _fail(f"this needs the {extra} extra, which is not installed: pip install 'tilepick[{extra}]'")


def _trim_start_up() -> None:
    """For a process that is only this command. A remote `select` is nearly all imports and teardown."""
    # httpx imports Rich, Click and Pygments for a command line of its own, unless that import fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # Imports make few cycles, and the collector need not walk every module again on the way out.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _fail(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(1)


if __name__ == "__main__":
    main()
