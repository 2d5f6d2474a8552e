"""The two tiers of public names, from whose docstrings the API reference is made."""

import inspect
from functools import cached_property

import pytest

import dtorch_core as dt
from dtorch_core import extend

METHODS = property | cached_property | classmethod | staticmethod


def documents(cls, name):
    return any(inspect.getdoc(vars(base)[name]) for base in cls.__mro__ if name in vars(base))


def test_the_top_tier_is_small_and_apart_from_the_other():
    assert len(dt.__all__) <= 60
    assert not set(dt.__all__) & set(extend.__all__)


@pytest.mark.parametrize("module", [dt, extend], ids=["dt", "extend"])
def test_every_public_class_function_and_method_has_a_docstring(module):
    missing = []
    for name in module.__all__:
        value = getattr(module, name)
        if not value.__doc__:
            missing.append(name)
        for member, found in vars(value).items() if inspect.isclass(value) else ():
            is_method = inspect.isfunction(found) or isinstance(found, METHODS)
            if is_method and not member.startswith("_") and not documents(value, member):
                missing.append(f"{name}.{member}")
    assert missing == []
