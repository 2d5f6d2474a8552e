"""The arguments of `dtorch serve` and `dtorch chat`. They are checked before torch is imported."""

from __future__ import annotations

from typing import Any

import click

import dtorch_models as dm
from dtorch_serve._addresses import check_api_key, check_origin, listen

_MEBIBYTE = 1 << 20


@click.command("serve")
@dm.ModelOptions.add
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 is any.")
@click.option(
    "--api-key",
    envvar="DTORCH_API_KEY",
    type=check_api_key,
    metavar="KEY",
    help="The key that clients must send. DTORCH_API_KEY keeps it out of the list of processes.",
)
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="A name by which clients call it.")
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    type=check_origin,
    metavar="URL",
    help="A site whose pages may call it.",
)
@click.option("--name", help="The model's name in the API. By default MODEL.")
@click.option(
    "--max-batch",
    type=click.IntRange(1, 1024),
    default=16,
    show_default=True,
    help="Requests that run at once.",
)
@click.option(
    "--max-queue", type=click.IntRange(0), default=256, show_default=True, help="Requests that may wait."
)
@click.option(
    "--max-body", type=click.IntRange(1), default=_MEBIBYTE, show_default=True, help="Bytes of a request."
)
@click.option("--cache-tokens", type=click.IntRange(2), help="By default 1 GiB's, or half the weights' size.")
@click.option(
    "--drain", type=click.IntRange(0), default=60, show_default=True, help="Seconds to finish after SIGTERM."
)
def serve(
    source: dm.ModelOptions, host: str, port: int, name: str | None, drain: int, **options: Any
) -> None:
    """Serve MODEL, a hub name or a folder, through OpenAI's API."""
    sizes = {key: options.pop(key) for key in ("max_batch", "max_queue", "cache_tokens")}
    options["hosts"] += (host,)
    with listen(host.strip(), port, has_key=options["api_key"] is not None) as socket:
        model, tokenizer, _ = source.load()
        from dtorch_serve._app import create_app
        from dtorch_serve._server import run

        with dm.Engine(model, tokenizer, **sizes) as engine:
            if engine.unpaged is not None:
                click.echo(f"Requests will run one at a time, since {engine.unpaged}.", err=True)
            name = name or source.model
            run(
                create_app(engine, name, **options),
                socket,
                drain,
                f"{name}, with a context of {engine.context},",
            )


@click.command("chat")
@dm.ModelOptions.add
@click.option("--system", help="The system message.")
@click.option("--max-new-tokens", type=click.IntRange(1), help="By default, as many as there is room for.")
@click.option("--temperature", type=click.FloatRange(0, 1e4), default=0.0, help="0 is greedy.")
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), help="The seed for sampling.")
def chat(source: dm.ModelOptions, system: str | None, max_new_tokens: int | None, **sampling: Any) -> None:
    """Talk to MODEL, a hub name or a folder, in the terminal."""
    model, tokenizer, _ = source.load()
    if not tokenizer.chat_template:
        raise click.ClickException(f"{source.model!r} has no chat template: use dtorch generate")
    from dtorch_serve._chat import converse

    with dm.Engine(model, tokenizer, max_batch=1) as engine:
        converse(engine, system, max_new_tokens, sampling)
