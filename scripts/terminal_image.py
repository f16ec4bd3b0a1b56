"""Draws what tmux shows as a picture, for the README and for looking at the screen."""

from __future__ import annotations

import subprocess
import sys
from functools import cache

from PIL import Image, ImageDraw, ImageFont
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.terminal_theme import TerminalTheme
from rich.text import Text

_WIDTH = 9
_HEIGHT = 18
_MARGIN = 8
_COLOURS = [
    *((30, 32, 40), (240, 113, 120), (140, 205, 120), (235, 195, 110)),
    *((95, 135, 200), (200, 140, 225), (100, 200, 215), (215, 218, 225)),
]
_THEME = TerminalTheme((22, 24, 30), (215, 218, 225), _COLOURS)
_SHADES = {"█": 1.0, "▓": 0.7, "▒": 0.5, "░": 0.35}


@cache
def _font(name: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(f"{name}.ttf", 15)


def capture(session: str, server: str = "default") -> str:
    command = ["tmux", "-L", server, "capture-pane", "-e", "-N", "-p", "-t", session]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _blend(ink: tuple[int, ...], paper: tuple[int, ...], share: float) -> tuple[int, ...]:
    return tuple(round(a * share + b * (1 - share)) for a, b in zip(ink, paper, strict=True))


def draw(ansi: str) -> Image.Image:
    lines = Text.from_ansi(ansi.rstrip("\n")).split("\n", allow_blank=True)
    size = (max(line.cell_len for line in lines) * _WIDTH, len(lines) * _HEIGHT)
    image = Image.new(
        "RGB", (size[0] + 2 * _MARGIN, size[1] + 2 * _MARGIN), _THEME.background_color
    )
    pen = ImageDraw.Draw(image)
    console = Console()
    for row, line in enumerate(lines):
        x = _MARGIN
        y = _MARGIN + row * _HEIGHT
        for text, given, _ in line.render(console):
            style = given or Style()
            ink: tuple[int, ...] = (
                style.color.get_truecolor(_THEME) if style.color else _THEME.foreground_color
            )
            paper: tuple[int, ...] = (
                style.bgcolor.get_truecolor(_THEME, False)
                if style.bgcolor
                else _THEME.background_color
            )
            ink, paper = (paper, ink) if style.reverse else (ink, paper)
            ink = _blend(ink, paper, 0.6 if style.dim else 1)
            for char in text:
                right = x + _WIDTH * cell_len(char)
                pen.rectangle((x, y, max(x, right - 1), y + _HEIGHT - 1), paper)
                if char in _SHADES:
                    pen.rectangle(
                        (x, y + 2, right - 1, y + _HEIGHT - 3), _blend(ink, paper, _SHADES[char])
                    )
                elif "▉" <= char <= "▏":
                    eighths = 8 - (ord(char) - ord("█"))
                    pen.rectangle((x, y + 2, x + _WIDTH * eighths // 8 - 1, y + _HEIGHT - 3), ink)
                else:
                    mono = "DejaVuSansMono-Bold" if style.bold else "DejaVuSansMono"
                    pen.text((x, y), char, ink, _font("DejaVuSans" if "⠀" <= char <= "⣿" else mono))
                x = right
    return image


if __name__ == "__main__":
    draw(capture(*sys.argv[2:])).save(sys.argv[1])
