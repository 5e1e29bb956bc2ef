"""Saves figures as PNG, SVG and PDF."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from sgdlab.core.presentation import Picture
from sgdlab.report.generated_files import get_signature, list_figure_files, require_absent
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import open_atomic

# The date and the version are omitted, so that equal figures have equal bytes.
_METADATA_BY_FORMAT: dict[str, dict[str, Any]] = {
    "png": {"Software": None},
    "svg": {"Date": None},
    "pdf": {"Producer": None, "CreationDate": None},
}
_RC_PARAMS: Any = {"svg.hashsalt": "sgdlab", "pdf.fonttype": 42}  # publishers refuse Type 3 fonts


def save_picture(picture: Picture, directory: Path, root: Path) -> dict[str, Any]:
    """Write `picture` to `directory`. Return its page block, with a path relative to `root`."""
    name, caption, figure, scale, narrow_figure = picture
    if not re.fullmatch(r"[\w-]+", name):
        raise StudyError(f"a figure is named {name!r}; allowed: letters, digits, _ and -")
    require_absent(*list_figure_files(directory, name))
    _write_figure(figure, directory / name, _METADATA_BY_FORMAT)
    if narrow_figure:
        _write_figure(narrow_figure, directory / f"{name}_narrow", ["svg"])
    return {
        "caption": f"{caption.rstrip('.')}." + (f" Scale: {scale}." if scale else ""),
        "file": (directory / name).relative_to(root).as_posix(),
        "narrow": bool(narrow_figure),
    }


def _write_figure(figure: Figure, stem: Path, formats: Iterable[str]) -> None:
    for file_format in formats:
        path = stem.with_suffix(f".{file_format}")
        metadata = _METADATA_BY_FORMAT[file_format] | {"Creator": get_signature(path)}
        with rc_context(_RC_PARAMS), open_atomic(path) as file:
            figure.savefig(file, format=file_format, dpi=100, metadata=metadata)
        figure.set_layout_engine(None)  # reuse the layout, which costs more than drawing
