"""Drawing a tensor's blocks in a terminal or a notebook."""

from __future__ import annotations

import html
import shutil
import sys
from typing import Any

import dtorch_core as dt
from dtorch_ops_system._blocks import Blocks

_NOTEBOOK_COLUMNS = 16


def _ipython_shell() -> Any:
    """The running IPython shell, or None. It shows a drawing as HTML where it can, and otherwise as text."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


class Drawing:
    """A table of which devices hold which block of a tensor. `str` gives it as text; notebooks show HTML."""

    def __init__(self, x: dt.Tensor) -> None:
        blocks = self._blocks = Blocks(x)
        mesh = x.device_mesh
        dims = zip(mesh.mesh_dim_names or range(mesh.ndim), mesh.shape, x.placements, strict=True)
        placed = ", ".join(f"{name!r} ({size}): {placement}" for name, size, placement in dims)
        self._title = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)} on mesh dims {placed}"
        self._notes = []
        if blocks.reduce_op:
            self._notes.append(f"Devices hold partial values, with a {blocks.reduce_op} pending.")
        if blocks.idle:
            self._notes.append(f"Empty on {blocks.name(blocks.idle)}.")
        self._shown_in_cell: int | None = None

    def __repr__(self) -> str:
        return f"<Drawing of {self._title}>"

    def __str__(self) -> str:
        lines = self._ascii_table(horizontal=True)
        if lines and len(lines[-1]) > shutil.get_terminal_size().columns:
            lines = self._ascii_table(horizontal=False)
        return "\n".join([self._title, *lines, *self._notes])

    def _ascii_table(self, horizontal: bool) -> list[str]:
        """The lines of the table. They are ASCII, which any terminal or log file takes."""
        rows, lines = self._blocks.grid(horizontal), []
        if not rows:
            return []
        margin, *widths = [max(len(text) for text, _ in column) for column in zip(*rows, strict=True)]
        rule = " " * margin + " +" + "".join("-" * (width + 2) + "+" for width in widths)
        for (label, _), *cells in rows:
            edge = " " if cells[0][1] is None else "|"
            texts = [f" {text:^{width}} {edge}" for (text, _), width in zip(cells, widths, strict=True)]
            lines += [f"{label:>{margin}} {edge}{''.join(texts)}".rstrip(), rule]
        return lines if rows[0][1][1] is None else [rule, *lines]

    def _repr_html_(self) -> str:
        def cell(text: str, device: int | None) -> str:
            if device is None:
                return f"<th>{html.escape(text)}</th>"
            colour = f"background:hsl({device * 137 % 360},65%,82%);color:black"
            return f'<td style="{colour};text-align:center;padding:1em">{html.escape(text)}</td>'

        rows = self._blocks.grid(horizontal=True)
        if rows and len(rows[0]) - 1 > _NOTEBOOK_COLUMNS:
            rows = self._blocks.grid(horizontal=False)
        body = "".join(f"<tr>{''.join(cell(*each) for each in row)}</tr>" for row in rows)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes)
        return f"<div><p>{html.escape(self._title)}</p><table>{body}</table>{notes}</div>"

    def _ipython_display_(self) -> None:
        """Show the drawing at most once a cell. `visualize` shows it, and IPython would do so again."""
        shell = _ipython_shell()
        if shell.execution_count != self._shown_in_cell:
            self._shown_in_cell = shell.execution_count
            shell.display_pub.publish({"text/plain": str(self), "text/html": self._repr_html_()})


def visualize(x: dt.Tensor, *, show: bool = True) -> Drawing:
    """Draw which devices hold which block of a tensor. It reads no values, and waits for no device.

    Args:
        x: A distributed tensor.
        show: Whether to print the drawing, or in a notebook to display it as HTML.

    Returns:
        The drawing, whose `str` is the text.
    """
    if not isinstance(x, dt.Tensor):
        raise dt.InputError(f"visualize takes a dt.Tensor, not a {type(x).__module__}.{type(x).__name__}")
    drawing = Drawing(x)
    if show and _ipython_shell():
        drawing._ipython_display_()
    elif show:
        print(drawing)
    return drawing
