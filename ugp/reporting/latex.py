"""Tables as LaTeX."""

from collections.abc import Sequence

_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # which would otherwise be an optional argument of the preceding line break
        "*": "{*}",
        "\n": " ",
        "±": r"$\pm$",
        "†": r"$^\dagger$",
        "λ": r"$\lambda$",
        "−": "$-$",
        "×": r"$\times$",
    }
)


def format_tabular(
    headings: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int
) -> str:
    """Return a `tabular` environment for the booktabs package. Cells are escaped as text."""
    alignment = ("l" * text_columns).ljust(len(headings), "r")
    header, *body = (
        " & ".join(cell.translate(_ESCAPES) for cell in row) + r" \\" for row in (headings, *rows)
    )
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
