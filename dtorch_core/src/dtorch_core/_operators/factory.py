"""The registry of operators."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch

from dtorch_core._compat import OpOverload
from dtorch_core._errors import InputError, PlacementError, PluginError
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.spec import ShardInfo, Spec
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.operand import Operand
from dtorch_core._operators.operator import Operator, OpParam
from dtorch_core._plugins import plugins

Decomposition = Callable[[Operator, Sequence[Any]], torch.Tensor | Sequence[torch.Tensor] | None]

_SCRIPT = "dt.register"


class OperatorFactory:
    """The registry of operators: those of the installed packs, and those given to `dt.register`."""

    def __init__(self) -> None:
        self._origins: dict[type[Operator], tuple[str, str]] = {}  # the plugin's name, and its name in errors
        self._decompositions: dict[str, list[Decomposition]] = {}
        declared = list(
            plugins().collect("dtorch_operators", lambda classes: [_checked(cls) for cls in classes])
        )
        for _, table in plugins().collect("dtorch_decompositions", dict):
            for op_type, function in table.items():
                self._decompositions.setdefault(op_type, []).append(function)
        loaded = [(plugin, classes) for plugin, classes in declared if plugin.status == "loaded"]
        self._index({cls: (plugin.name, str(plugin)) for plugin, classes in loaded for cls in classes})

    @staticmethod
    @cache
    def default() -> OperatorFactory:
        """The factory that serves this process's calls."""
        return OperatorFactory()

    def _index(self, origins: dict[type[Operator], tuple[str, str]]) -> None:
        def winners(claims: Iterable[tuple[Any, type[Operator]]]) -> dict[Any, type[Operator]]:
            rivals: dict[Any, list[type[Operator]]] = {}
            for key, cls in claims:
                rivals.setdefault(key, []).append(cls)
            for key, classes in rivals.items():
                rivals[key] = classes = [cls for cls in classes if cls.overrides] or classes
                if len(classes) > 1:
                    owners = " and ".join(f"{cls.__qualname__} of {origins[cls][1]}" for cls in classes)
                    raise PluginError(
                        f"{key} is claimed by {owners}. Set `overrides = True` on exactly one, "
                        "or name a plugin in DTORCH_DISABLE_PLUGINS."
                    )
            return {key: classes[0] for key, classes in rivals.items()}

        by_type = winners((cls.op_type, cls) for cls in origins)
        # An overridden operator's param and overloads stay in use, unless its successor claims them.
        by_param = {cls.param_type: cls for cls in origins} | winners(
            (c.param_type, c) for c in by_type.values()
        )
        by_torch = {op: cls for cls in origins for op in cls.torch_ops}
        by_torch |= winners((op, cls) for cls in by_type.values() for op in cls.torch_ops)
        self._origins, self._by_type, self._by_param, self._by_torch = origins, by_type, by_param, by_torch

    def register(self, cls: type[Operator]) -> None:
        """Add an operator. It replaces one of that `op_type` that was added this way, as in a notebook."""
        _checked(cls)
        kept = {
            c: origin
            for c, origin in self._origins.items()
            if origin[0] != _SCRIPT or c.op_type != cls.op_type
        }
        self._index({cls: (_SCRIPT, _SCRIPT)} | kept)

    def operators(self) -> list[type[Operator]]:
        """All operators, in order of `op_type`."""
        return [self._by_type[op_type] for op_type in sorted(self._by_type)]

    def plugin_of(self, cls: type[Operator]) -> str:
        """The entry-point name of the pack that ships an operator."""
        return self._origins[cls][0]

    def for_param(self, param: OpParam) -> type[Operator]:
        """The operator class whose `param_type` is that of `param`. Raises PluginError if there is none."""
        if not isinstance(param, OpParam):
            raise InputError(f"expected an instance of a dt.OpParam subclass, not {param!r}")
        if type(param) not in self._by_param:
            raise PluginError(
                f"no operator takes {type(param).__name__}: install its pack, or dt.register its Operator"
            )
        return self._by_param[type(param)]

    def for_torch(self, op: OpOverload) -> type[Operator] | None:
        """The operator class that lists this overload in its `torch_ops`, if one does."""
        return self._by_torch.get(op)

    def fallback(self, op: OpOverload) -> Callable[..., Any] | None:
        """What serves an overload that no operator lists: an operator's class, a function, or None."""
        found: Callable[..., Any] | None = plugins().manager.hook.dtorch_fallback(op=op)
        return found

    def torch_ops(self) -> list[OpOverload]:
        """Every overload that some operator lists."""
        return list(self._by_torch)

    def decompositions(self, cls: type[Operator]) -> list[Decomposition]:
        """The decompositions to try for an operator, in order."""
        own = [cls.decompose] if cls.decompose is not Operator.decompose else []
        return [*self._decompositions.get(cls.op_type, ()), *own]

    def kernel(self, operator: Operator, shard: ShardInfo) -> Callable[..., torch.Tensor] | None:
        """The kernel that a pack offers for an operator with one output on this device, if any does."""
        offered: Callable[..., torch.Tensor] | None = plugins().manager.hook.dtorch_kernel(
            operator=operator, shard=shard
        )
        return offered

    def test_strategies(self, cls: type[Operator]) -> list[Any]:
        """The hypothesis strategies that the packs offer for an operator."""
        return list(plugins().manager.hook.dtorch_test_strategies(operator=cls))

    def new_operator(
        self,
        param: OpParam,
        inputs: Sequence[torch.Tensor | Operand | None],
        device_mesh: DeviceMesh | None = None,
    ) -> Operator:
        """Create the operator for `param` and run its inference, or raise. Nothing enters the graph.

        `inputs` are tensors of either kind, Operands or None. Plain tensors count as replicated.
        """
        mesh = common_mesh(inputs, device_mesh) or DeviceMesh("cpu", [0])
        operator = create(self.for_param(param), param, [spec_of(x, mesh) for x in inputs], mesh)
        operator.infer()
        return operator


def create(cls: type[Operator], param: OpParam, specs: Sequence[Spec | None], mesh: DeviceMesh) -> Operator:
    """An operator on placeholder operands, so that a cached one keeps no user's tensor alive."""
    return cls(param, [Operand(spec) if spec else None for spec in specs], mesh)


def dense_meta(tensor: torch.Tensor) -> TensorMeta:
    """The meta of a plain tensor. Raises InputError for a sparse, nested or quantized one."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        hint = ": if nn.TransformerEncoder made this nested one, build it with enable_nested_tensor=False"
        raise InputError(
            f"only dense tensors can be distributed or mixed with distributed ones{hint * tensor.is_nested}"
        )
    return TensorMeta.of(tensor)


def spec_of(value: torch.Tensor | Operand | None, mesh: DeviceMesh) -> Spec | None:
    """The spec of an Operand or a tensor. A plain tensor counts as replicated on `mesh`."""
    if value is None:
        return None
    spec: Spec | None = value.spec if isinstance(value, Operand) else getattr(value, "_spec", None)
    if spec is None:
        if not isinstance(value, torch.Tensor):
            raise InputError(
                f"an operator's inputs are tensors or None, not {value!r}; other values go in its param"
            )
        return Spec.of(dense_meta(value), mesh)
    spec.check_live()
    return spec


def common_mesh(
    values: Iterable[torch.Tensor | Operand | None], given: DeviceMesh | None = None
) -> DeviceMesh | None:
    """The one mesh that the distributed tensors among `values` are on."""
    meshes = dict.fromkeys(
        mesh for mesh in (given, *(getattr(x, "device_mesh", None) for x in values)) if mesh
    )
    if len(meshes) > 1:
        first, second, *_ = meshes
        raise PlacementError(
            f"the inputs are on different meshes, {first} and {second}. "
            "Move one with tensor.redistribute(device_mesh, placements)."
        )
    return next(iter(meshes), None)


def _checked(cls: object) -> type[Operator]:
    if not (isinstance(cls, type) and issubclass(cls, Operator)):
        raise PluginError(f"{cls!r} is not a subclass of dt.Operator")
    if inspect.isabstract(cls):
        raise PluginError(f"{cls.__name__} must define {' and '.join(sorted(cls.__abstractmethods__))}")
    if not isinstance(getattr(cls, "op_type", None), str):
        raise PluginError(f"{cls.__name__} needs an op_type, such as 'acme::softcap'")
    param: Any = getattr(cls, "param_type", None)
    if not (isinstance(param, type) and issubclass(param, OpParam)) or param is OpParam:
        raise PluginError(f"{cls.__name__} needs a param_type: a subclass of dt.OpParam of its own")
    # Fields that the dataclass does not know would be missing from cache keys.
    if set(inspect.get_annotations(param)) - set(param.__dataclass_fields__) or not dataclasses.is_dataclass(
        param
    ):
        raise PluginError(f"{param.__name__} must be decorated with @dataclass(frozen=True)")
    for op in cls.torch_ops:
        if not isinstance(op, OpOverload):
            raise PluginError(
                f"{cls.__name__}.torch_ops holds overloads such as torch.ops.aten.add.Tensor, not {op}"
            )
    return cls
