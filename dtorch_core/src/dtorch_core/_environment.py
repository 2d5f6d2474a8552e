"""Reading environment variables as people type them."""

import os


def switch(name: str, default: bool) -> bool:
    """Whether an environment variable is on. One that is unset or blank gives the default."""
    text = os.environ.get(name, "").strip().lower()
    return text not in ("0", "false", "off", "no") if text else default
