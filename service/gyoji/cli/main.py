"""The `gyoji` command. It imports only the subcommand that runs, so that `--help` is fast."""

import sys

TYPE_CHECKING = False  # Importing `typing` would slow `--help`.
if TYPE_CHECKING:
    import typer

_SUMMARIES = {
    "serve": "Start the HTTP service.",
    "scenarios": "List, show, add and remove scenarios.",
    "run": "Run one episode, to watch, plot or record it.",
    "train": "Train a policy and store it.",
    "evaluate": "Compare policies on the same seeds.",
    "policies": "List, show, import, export, alias and remove policies.",
    "jobs": "List, show, cancel and resume training and evaluation jobs.",
}


def main() -> None:
    """Run the subcommand that `sys.argv` names. A `GyojiError` is printed without a traceback."""
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in _SUMMARIES:
        from gyoji.core.errors import GyojiError

        try:
            _load_app(name)(arguments, prog_name=f"gyoji {name}")
        except GyojiError as error:
            sys.exit(f"gyoji: {error}")
    elif name == "--version":
        from importlib.metadata import version

        print(version("gyoji"))
    elif name in ("--help", "-h"):
        print("Usage: gyoji COMMAND [--help]\n\nTraffic control on SUMO.\n\nCommands:")
        print("\n".join(f"  {command:<11}{summary}" for command, summary in _SUMMARIES.items()))
    else:
        choices = ", ".join(_SUMMARIES)
        print(f"gyoji: unknown command {name!r}; choose from {choices}", file=sys.stderr)
        sys.exit(2)


def _load_app(name: str) -> typer.Typer:
    """Import and return the Typer app of the subcommand `name`."""
    if name in ("scenarios", "policies"):
        from gyoji.cli import catalog

        return catalog.scenarios_app if name == "scenarios" else catalog.policies_app
    if name in ("run", "evaluate"):
        from gyoji.cli import episodes

        return episodes.run_app if name == "run" else episodes.evaluate_app
    if name in ("train", "jobs"):
        from gyoji.cli import jobs

        return jobs.train_app if name == "train" else jobs.jobs_app
    return _create_serve_app()


def _create_serve_app() -> typer.Typer:
    import typer

    from gyoji.cli.common import create_app

    app = create_app()

    @app.command()
    def start_server(
        host: str | None = typer.Option(
            None, help="Default: 127.0.0.1. A non-loopback address requires a token."
        ),
        port: int | None = typer.Option(None, help="Default: 8000. 0 selects a free port."),
    ) -> None:
        """Start the HTTP service on `host` and `port`.

        docs/operations.md lists its GYOJI_* settings.
        """
        from gyoji.api import server
        from gyoji.api.settings import ServerSettings

        server.run_server(ServerSettings.load(host=host, port=port))

    return app
