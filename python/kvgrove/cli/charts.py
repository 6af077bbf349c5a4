"""The file that `--plot` writes."""

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from kvgrove.errors import InvalidArgumentError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check_path(path: Path) -> None:
    """Raise now whatever would stop `save` after a long replay."""
    from kvgrove.utils import needing  # It imports anyio, which --help does without.

    with needing("plot"):
        import_module("matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InvalidArgumentError(f"--plot must end in .png, .svg or .pdf, not {path.name!r}")
    if not path.parent.is_dir():
        raise InvalidArgumentError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidArgumentError(f"cannot write {path}: it is a folder, or read-only")


def save(draw: "Callable[[Figure], None]", path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), dpi=150, layout="constrained")
    draw(figure)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path, bbox_inches="tight", pad_inches=0.15)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror}") from None
