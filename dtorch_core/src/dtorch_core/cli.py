"""The `dtorch` command. It imports torch, and other packs' commands, only to run them."""

from __future__ import annotations

import ast
import dataclasses
import json
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import importlib_metadata

from dtorch_core._errors import DTorchError

__all__ = ["main"]

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _command_points() -> dict[str, importlib_metadata.EntryPoint]:
    return {point.name: point for point in importlib_metadata.entry_points(group="dtorch.commands")}


def _docstring(point: importlib_metadata.EntryPoint) -> str | None:
    """The docstring of an entry point's function, read from its source, since an import could load torch."""
    with suppress(ImportError, OSError, SyntaxError, ValueError):
        package, *submodules = point.module.split(".")
        spec = find_spec(package)
        for name in submodules:
            spec = spec and PathFinder.find_spec(name, spec.submodule_search_locations or [])
        if spec and spec.origin:
            for node in ast.parse(Path(spec.origin).read_bytes()).body:
                if isinstance(node, ast.FunctionDef) and node.name == point.attr:
                    return ast.get_docstring(node)
    return None


def _help_text(point: importlib_metadata.EntryPoint) -> str | None:
    """What `dtorch --help` says of a pack's command: its docstring, or else its distribution's summary."""
    metadata = point.dist and point.dist.metadata
    return _docstring(point) or (metadata.get("Summary") if metadata else None)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *_command_points()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        point = _command_points().get(cmd_name)
        if cmd_name in self.commands or point is None:
            return self.commands.get(cmd_name)
        owner = point.dist.name if point.dist else point.value
        try:
            command = point.load()
        except Exception as error:
            raise click.ClickException(
                f"the command {cmd_name} of {owner} failed to load: {error}"
            ) from error
        if not isinstance(command, click.Command):
            raise click.ClickException(f"the command {cmd_name} of {owner} is not a click command")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        stand_ins = {name: click.Command(name, help=_help_text(p)) for name, p in _command_points().items()}
        commands = sorted({**stand_ins, **self.commands}.items())
        with formatter.section("Commands"):
            formatter.write_dl([(name, command.get_short_help_str(200)) for name, command in commands])


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
        # Every command's choices are then taken in any letter case.
        "token_normalize_func": lambda word: word.strip().lower(),
    },
)
@click.version_option(package_name="dtorch-core", prog_name="dtorch")
def _dtorch() -> None:
    """PyTorch across many devices from one Python process."""


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


@_dtorch.command("plugins")
@_json_option
def _list_plugins(as_json: bool) -> None:
    """List the installed packs, and whether each loaded."""
    from dtorch_core._api import OperatorFactory
    from dtorch_core._plugins import plugins

    # A pack can also fail when asked for what it offers.
    try:
        OperatorFactory.default()
    except DTorchError as error:
        click.echo(f"Warning: {error}", err=True)
    list(plugins().collect("dtorch_executors", dict))
    list(plugins().collect("dtorch_rewrites", list))
    for plugin, note in plugins().collect("dtorch_status", "".join):
        plugin.note = note or None
    found = plugins().found
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(plugin) for plugin in found], indent=2))
        return
    rows = [
        (p.name, p.distribution, p.version, ": ".join(filter(None, (p.status, p.error or p.note))))
        for p in found
    ]
    _print_table([("NAME", "DISTRIBUTION", "VERSION", "STATUS"), *rows])


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


@_dtorch.command("ops")
@click.argument("name", required=False)
@_json_option
def _list_operators(name: str | None, as_json: bool) -> None:
    """List the operators, their packs and the torch overloads they serve.

    With the NAME of an operator, a plugin or a torch function, also show the placement rules. Overloads of
    a torch function that have no rule are listed by the way they take.
    """
    from dtorch_core._catalog import catalog

    entries = catalog(name)
    if as_json:
        click.echo(json.dumps(entries, indent=2))
    elif name is None:
        rows = [(entry["op_type"], entry["plugin"], _first_few(entry["torch_ops"])) for entry in entries]
        _print_table([("OPERATOR", "PLUGIN", "SERVES"), *rows])
    else:
        click.echo("\n\n".join("\n".join(_details(entry)) for entry in entries))


def _details(entry: dict[str, Any]) -> Iterator[str]:
    from dtorch_core._catalog import WAYS

    ruled = entry["way"] == "rule"
    yield (
        f"{entry['op_type']}, of the plugin {entry['plugin']}"
        if ruled
        else f"{entry['way']}: {WAYS[entry['way']]}"
    )
    served = ", ".join(entry["torch_ops"]) or "dt.call only"
    yield textwrap.fill(f"serves: {served}", 110, initial_indent="  ", subsequent_indent="    ")
    for rule in entry.get("rules", ()):
        yield f"  rules for {_first_few(rule['calls'])} on ({', '.join(rule['inputs'])}):"
        yield from (f"    {row}" for row in rule["rows"] or ["none: it runs once, on whole tensors"])
    if ruled and not entry["rules"]:
        yield "  rules: it has no example to show them on"


def main(args: Sequence[str] | None = None) -> None:
    """Run the command. An error that the user can mend is one line, with no traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        status = _dtorch.main(args, "dtorch", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except (click.ClickException, DTorchError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"Error: {' '.join(message.split())}", err=True)
        status = getattr(error, "exit_code", 1)
    except click.Abort:
        status = 130
    sys.exit(status if isinstance(status, int) else 0)
