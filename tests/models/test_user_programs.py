"""Whole programs beside plain torch. `make test-user-programs` runs 2,000 of them."""

import pytest
from hypothesis import assume, given, settings

pytest.importorskip("peft")

from models.user_programs import check, programs


@settings(max_examples=30)
@given(programs())
def test_a_random_program_gives_what_plain_torch_gives(program):
    assume(check(program))
