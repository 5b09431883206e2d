"""Escapes text for LaTeX and for Markdown, so that a name is displayed as it was typed."""

import re
import unicodedata

_GREEK_LETTER_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta kappa mu nu xi pi rho sigma tau phi psi omega"
)
_LATEX_ESCAPES = {
    # Display names often have Greek letters, which pdflatex supports only in math mode.
    **{
        unicodedata.lookup(f"GREEK SMALL LETTER {name}"): f"$\\{name}$"
        for name in _GREEK_LETTER_NAMES.split()
    },
    "\N{GREEK SMALL LETTER LAMDA}": r"$\lambda$",
    **{
        unicodedata.lookup(f"GREEK CAPITAL LETTER {name}"): f"$\\{name.title()}$"
        for name in ("gamma", "delta", "theta", "pi", "sigma", "phi", "psi", "omega")
    },
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    "\N{EN DASH}": "--",
    **{character: "\\" + character for character in "&%$#_{}"},
    # At the start of a row, these would be parsed as an argument of the preceding line break.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_MARKDOWN_SPECIAL_PATTERN = re.compile(r"([\\`*_<>|&$~!]|\](?=[(\[]))")


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets `text`."""
    return "".join(_LATEX_ESCAPES.get(character, character) for character in text)


def escape_markdown(text: str) -> str:
    """Return Markdown source that displays `text`, inside a table cell too."""
    return _MARKDOWN_SPECIAL_PATTERN.sub(r"\\\1", text)
