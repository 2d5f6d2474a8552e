"""Every private name of torch, and every detail of CPython, that the core uses."""

# ruff: noqa: F403
from dtorch_core._compat.cpython import *
from dtorch_core._compat.dispatcher import *
from dtorch_core._compat.dynamo import *
from dtorch_core._compat.overloads import *
from dtorch_core._compat.switches import *
from dtorch_core._compat.tensors import *
from dtorch_core._compat.training import *
