"""Tables as CSV, LaTeX and Markdown, with a user's text escaped in each."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from sgdlab.report.generated_files import get_signature
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.utils.files import write_text

_LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
}


@dataclass(frozen=True)
class Table:
    """The data `frame`, saved under `name`, with the texts that accompany it on the page."""

    name: str
    title: str
    note: str
    scale: str
    frame: pd.DataFrame
    headings: dict[str, str] = field(default_factory=dict)  # display names, by column

    def save(self, directory: Path, styles: OptimizerStyles) -> dict[str, Any]:
        """Write CSV and LaTeX to `directory`, with labels from `styles`. Return its page block."""
        write_csv(directory / f"{self.name}.csv", self.frame.assign(scale=self.scale))
        cells = self._format_cells(styles)
        # pandas' own escaping skips the caption, and leaves <, > and | to print as other symbols.
        styler = cells.map(escape_latex).rename(columns=escape_latex).style.hide()
        rules = [
            {"selector": f"{position}rule", "props": ":hline;"}
            for position in ("top", "mid", "bottom")
        ]
        caption = escape_latex(f"{self.title} ({self.scale}). {self.note}")
        text = styler.set_table_styles(rules).to_latex(caption=caption)
        path = directory / f"{self.name}.tex"
        write_text(path, f"% {get_signature(path)}\n{text}")
        texts = {"title": self.title, "note": self.note, "scale": self.scale}
        return texts | {"header": list(cells.columns), "rows": cells.to_numpy().tolist()}

    def _format_cells(self, styles: OptimizerStyles) -> pd.DataFrame:
        """Return the cells as text, without empty columns."""
        labeled_frame = self.frame.apply(
            lambda column: column.map(styles.get_label) if column.name == "optimizer" else column
        )
        cells = labeled_frame.astype(object).map(lambda value: format_value(value, 4))
        cells = cells.loc[:, (cells != "").any() | cells.empty]
        return cells.rename(columns=lambda name: self.headings.get(name, name.replace("_", " ")))


def format_value(value: Any, digits: int) -> str:
    """Return `value` as text: a float to `digits` significant digits, a missing value as ""."""
    if pd.isna(value):
        return ""
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _format_csv_cell(value: Any) -> str:
    # A spreadsheet would evaluate text that starts like a formula.
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return "'" * is_formula + format_value(value, 7)


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    """Write `frame` to `path`, with floats to 7 digits and with formulas escaped."""
    write_text(path, frame.map(_format_csv_cell).to_csv(index=False, lineterminator="\n"))


def write_captions(directory: Path, blocks: list[dict[str, Any]]) -> None:
    """Write `captions.csv` to `directory`, from the `blocks` that `save_picture` returned."""
    rows = [(Path(block["file"]).name, block["caption"]) for block in blocks]
    write_csv(directory / "captions.csv", pd.DataFrame(rows, columns=["figure", "caption"]))


def escape_latex(text: str) -> str:
    """Return `text` on one line, with LaTeX's special characters escaped."""
    return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))


def escape_markdown(text: object) -> str:
    """Return `text` on one line, with Markdown's special characters escaped."""
    # An underscore inside a word starts no emphasis, so it is not escaped.
    return re.sub(
        r"([\\`*\[\]<>|#~$&!@]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(text).split())
    )
