"""Replaces box-drawing and block characters with ASCII, for terminals without UTF-8."""

from __future__ import annotations

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter

# Each ASCII character, and the characters that it stands in for.
_STAND_INS = {
    "-": "─▄",
    "=": "━▅",
    "|": "│┃",
    "+": "╭╮╰╯┌┐└┘├┤┬┴┼▓",
    "#": "█▇",
    "*": "●▆",
    ":": "▒",
    "o": "○",
    ".": "░▃·",
    "_": "▁▂",
    "^": "↑▲",
    "v": "↓▼",
    "<": "←◀",
    ">": "→▶",
    "~": "…",
}
_TRANSLATION = {ord(char): plain for plain, chars in _STAND_INS.items() for char in chars}
# Plots are drawn in Braille characters, which have up to eight dots each.
_BRAILLE_BY_DOT_COUNT = " ..:::###"


def to_ascii(text: str) -> str:
    """Returns text in ASCII only. Every character keeps its width, so columns stay aligned."""
    text = text.translate(_TRANSLATION)
    return text if text.isascii() else "".join(map(_fallback, text))


def _fallback(char: str) -> str:
    if char.isascii():
        return char
    if "\u2800" <= char <= "\u28ff":
        return _BRAILLE_BY_DOT_COUNT[(ord(char) & 0xFF).bit_count()]
    if "▀" <= char <= "▟":  # These are the partial blocks at the end of a bar.
        return " "
    return "?" * cell_len(char)


class AsciiFilter(LineFilter):
    """Applies `to_ascii` to every line that Textual draws, including the panes' borders."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(to_ascii(text), style, control) for text, style, control in segments]
