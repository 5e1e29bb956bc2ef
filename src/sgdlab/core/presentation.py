"""The types with which a problem controls how its results are shown."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sgdlab.utils.records import Record

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Presentation(Record):
    """Titles and columns of a problem's results. Empty fields derive from its name and columns."""

    title: str = ""
    data: str = ""
    model: str = ""
    unit: str = "samples"
    curves: dict[str, str] = {}  # the columns to draw and tabulate, with their axis labels
    headline: str = ""  # the column in metrics/<problem>.json and the ranking; default: the score
    table: str = "final"  # the file name of the table of final values
    note: str = ""  # shown under that table


class Picture(NamedTuple):
    """A figure, saved as `plots/<experiment>/<name>` in PNG, SVG and PDF, and shown on the page."""

    name: str
    caption: str
    figure: "Figure"
    scale: str = ""  # appended to the caption; default: the experiment's
    narrow: "Figure | None" = None  # the same figure in one column, for a phone


class FigureResults(Protocol):
    """The `results` argument of `Problem.figures`."""

    @property
    def metadata(self) -> Any:
        """The comparison's variants, and its optimizers with their labels and styles."""

    def curves(self, *columns: str) -> "pd.DataFrame":
        """Return a row for each epoch of each final run, with `columns` first."""

    def samples(self) -> dict[tuple[str, str], Any]:
        """Return what `Problem.samples` returned, by variant and optimizer."""
