"""The largest sizes that are accepted. Commands check them before they import torch."""

from __future__ import annotations

import re
from collections.abc import Mapping

import click

MOST_PLANNED_DEVICES = 16384
MOST_RUN_DEVICES = 256  # of one host
LONGEST_RING = 256  # each of its devices meets every other, in each layer
MOST_LAYERS = 1024
MOST_TOKENS = 2**24  # in a row
MOST_ROWS = 2**20
MOST_MICRO_BATCHES = 1024
COLDEST, HOTTEST = 1e-5, 1e4  # a lower temperature is greedy, since dividing by it would overflow


def check_layers(config: Mapping[str, object]) -> None:
    """Refuse a config.json that has over MOST_LAYERS layers, also in a config inside it."""
    for name, value in config.items():
        if isinstance(value, dict):
            check_layers(value)
        elif type(value) is int and value > MOST_LAYERS and re.search(r"(layers|n_layer|num_blocks)$", name):
            raise click.ClickException(f"the config's {name} is {value:,}, and the most is {MOST_LAYERS:,}")
