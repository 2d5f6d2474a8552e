"""Finding and loading packs. One that is broken is skipped with a warning, and the rest still work."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import importlib_metadata
import pluggy
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dtorch_core import hookspecs
from dtorch_core._call_site import hide_folder
from dtorch_core._errors import PluginError

_CORE = "dtorch-core"


@dataclass
class Plugin:
    """One entry point of the group `dtorch`. `status` is loaded, failed or disabled."""

    name: str
    distribution: str
    version: str
    status: str = "loaded"
    error: str | None = None
    note: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.distribution} {self.version})"


class Plugins:
    """The installed packs. pluggy's own loader drops a repeated name and stops at the first broken import."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("dtorch")
        self.manager.add_hookspecs(hookspecs)
        self.found: list[Plugin] = []
        self._by_key: dict[str, Plugin] = {}
        names = os.environ.get("DTORCH_DISABLE_PLUGINS", "").split(",")
        disabled = {canonicalize_name(name.strip()) for name in names}
        points = importlib_metadata.entry_points(group="dtorch")
        for point in sorted(points, key=lambda point: (point.name, point.dist.name if point.dist else "")):
            assert point.dist is not None
            plugin = Plugin(point.name, point.dist.name, point.dist.version)
            self.found.append(plugin)
            if disabled & {canonicalize_name(plugin.name), canonicalize_name(plugin.distribution)}:
                plugin.status = "disabled"
                continue
            try:
                _check_core_version(point.dist)
                self._register(plugin, point.load())
            except (Exception, SystemExit) as error:
                self.fail(plugin, error)

    def _register(self, plugin: Plugin, module: Any) -> None:
        key = str(plugin)
        self._by_key[key] = plugin
        for name in dir(module):
            marked = self.manager.parse_hookimpl_opts(module, name)
            if marked is None and name.startswith("dtorch_") and hasattr(hookspecs, name):
                raise PluginError(f"{name} lacks the @dt.hookimpl decorator")
            if (
                marked is not None
                and not marked.get("optionalhook")
                and not hasattr(hookspecs, marked.get("specname") or name)
            ):
                known = ", ".join(name for name in dir(hookspecs) if name.startswith("dtorch_"))
                raise PluginError(f"there is no hook {name}; the hooks are {known}")
        self.manager.register(module, key)
        package = sys.modules.get(getattr(module, "__package__", None) or "", module)
        for folder in getattr(package, "__path__", ()):
            hide_folder(folder)

    def fail(self, plugin: Plugin, error: BaseException) -> None:
        plugin.status, plugin.error = "failed", f"{type(error).__name__}: {error}"
        if self.manager.has_plugin(str(plugin)):
            self.manager.unregister(name=str(plugin))
        warnings.warn(f"DTorch skipped the plugin {plugin}: {plugin.error}", stacklevel=2)

    def collect(self, hook: str, check: Callable[[Any], Any]) -> Iterator[tuple[Plugin, Any]]:
        """Each pack's answer to a hook without arguments, passed through `check`, in order of name."""
        for implementation in sorted(
            getattr(self.manager.hook, hook).get_hookimpls(), key=lambda i: i.plugin_name
        ):
            plugin = self._by_key[implementation.plugin_name]
            try:
                answer = check(implementation.function() or ())
            except Exception as error:
                self.fail(plugin, error)
            else:
                yield plugin, answer

    def merge(self, hook: str, what: str, check: Callable[[Any], dict[Any, Any]] = dict) -> dict[Any, Any]:
        """The union of the tables that the packs give for a hook. Raises PluginError if two share a key."""
        merged, owners = {}, dict[object, Plugin]()
        for plugin, table in self.collect(hook, check):
            for key, value in table.items():
                if owners.setdefault(key, plugin) is not plugin:
                    name = repr(key) if isinstance(key, str) else key
                    raise PluginError(f"{what} {name} is offered by both {owners[key]} and {plugin}")
                merged[key] = value
        return merged

    def observer(self, hook: str) -> Callable[..., Any] | None:
        """The hook's caller, or None if nobody listens, so that an unused hook costs nothing."""
        caller: pluggy.HookCaller = getattr(self.manager.hook, hook)
        return caller if caller.get_hookimpls() else None


def _check_core_version(distribution: importlib_metadata.Distribution) -> None:
    version = importlib_metadata.version(_CORE)
    for text in distribution.requires or ():
        if not canonicalize_name(text).startswith(_CORE):
            continue
        wanted = Requirement(text)
        applies = canonicalize_name(wanted.name) == _CORE and (not wanted.marker or wanted.marker.evaluate())
        if applies and not wanted.specifier.contains(version, prereleases=True):
            raise PluginError(f"it needs {wanted}, and {version} is installed")


@cache
def plugins() -> Plugins:
    return Plugins()


def loaded_packs() -> dict[str, str]:
    """The version of each distribution whose plugin is loaded. A worker process needs the controller's."""
    return {each.distribution: each.version for each in plugins().found if each.status == "loaded"}
