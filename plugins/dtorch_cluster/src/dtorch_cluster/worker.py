"""Serve one device of a cluster. Start it with: torchrun --nproc-per-node K -m dtorch_cluster.worker"""

from __future__ import annotations

import argparse
import os
import sys

import dtorch_core as dt
from dtorch_cluster._options import DEFAULT_PORT, LOOPBACK, find_secret, seconds
from dtorch_cluster._workers.supervisor import Supervisor

__all__ = ["main"]

_FROM_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def main() -> None:
    """Parse the command line, and serve controllers as this torchrun rank until the process is killed."""
    parser = argparse.ArgumentParser("dtorch_cluster.worker", description=__doc__)
    add = parser.add_argument
    add(
        "--listen",
        default=LOOPBACK,
        help="an address of this host, or 0.0.0.0 for all (default: %(default)s)",
    )
    add(
        "--port", type=int, default=DEFAULT_PORT, help="where rank 0 meets controllers (default: %(default)s)"
    )
    add("--secret-file", help="by default DTORCH_SECRET_FILE; or else the secret is DTORCH_SECRET")
    add("--timeout", help="seconds within which a silent controller or host is given up (default: 10)")
    options = parser.parse_args()
    if not 0 < options.port < 1 << 16:
        parser.error(f"--port must be from 1 to 65535, not {options.port}")
    if missing := [name for name in _FROM_TORCHRUN if name not in os.environ]:
        parser.error(f"start it with torchrun, which sets {', '.join(missing)}")
    try:
        secret, timeout = find_secret(options.secret_file), seconds("timeout", options.timeout, 10.0)
        supervisor = Supervisor(options.listen.strip(), options.port, secret, timeout)
    except dt.DTorchError as error:
        sys.exit(f"dtorch_cluster.worker: {error}")
    supervisor.serve()


if __name__ == "__main__":
    main()
