"""Telling the user's code, whose Python state a dry run must restore, from the libraries'."""

LIBRARIES = ("torch", "numpy", "transformers", "diffusers", "peft", "kernels", "huggingface_hub", "packaging")
"""The packages whose models keep their state only in the attributes of their modules."""


def is_library(code: object) -> bool:
    """Whether a class or function belongs to one of the LIBRARIES, or to DTorch."""
    package = str(getattr(code, "__module__", "")).partition(".")[0]
    return package in LIBRARIES or package.startswith("dtorch_")
