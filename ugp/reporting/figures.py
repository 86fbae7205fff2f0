"""The style of the reports' figures."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib
from matplotlib.figure import Figure

_STYLE = {
    "text.parse_math": False,  # names are the user's text
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # TrueType, since many venues refuse Type 3 fonts
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass
class RenderedFigure:
    svg: bytes = b""
    pdf: bytes = b""


@contextmanager
def render_figure(width: float, height: float) -> Iterator[tuple[Figure, RenderedFigure]]:
    """Yield a figure of `width` by `height` inches, and the result that it is then saved into."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield (
            (figure := Figure((width, height), layout="constrained")),
            (result := RenderedFigure()),
        )
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
        figure.set_layout_engine("none")  # keeps the layout, which is the slowest part
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        result.svg, result.pdf = svg.getvalue(), pdf.getvalue()
