"""Renders what a tmux session shows as an image, for the README and for checking the console.

Usage: python -m scripts.terminal_image OUTPUT.png SESSION [TMUX_SERVER]
"""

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

Rgb = tuple[int, ...]

# These sizes are in pixels.
_CELL_WIDTH = 9
_CELL_HEIGHT = 18
_MARGIN = 8
_FONT_SIZE = 15

_THEME = TerminalTheme(
    background=(22, 24, 30),
    foreground=(215, 218, 225),
    normal=[
        (30, 32, 40),  # black
        (240, 113, 120),  # red
        (140, 205, 120),  # green
        (235, 195, 110),  # yellow
        (95, 135, 200),  # blue
        (200, 140, 225),  # magenta
        (100, 200, 215),  # cyan
        (215, 218, 225),  # white
    ],
)
_DIM_OPACITY = 0.6
# Block characters are drawn as rectangles, since the font's own leave gaps between cells.
_BLOCK_OPACITIES = {"█": 1.0, "▓": 0.7, "▒": 0.5, "░": 0.35}


def capture_pane(session: str, server: str = "default") -> str:
    """Return the text that a tmux session shows, with its ANSI colours."""
    command = ["tmux", "-L", server, "capture-pane", "-e", "-N", "-p", "-t", session]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def render_image(ansi: str) -> Image.Image:
    """Draw text with ANSI colours as a dark terminal would."""
    lines = Text.from_ansi(ansi.rstrip("\n")).split("\n", allow_blank=True)
    width = max(line.cell_len for line in lines) * _CELL_WIDTH + 2 * _MARGIN
    height = len(lines) * _CELL_HEIGHT + 2 * _MARGIN
    image = Image.new("RGB", (width, height), _THEME.background_color)
    pen = ImageDraw.Draw(image)
    console = Console()
    for row, line in enumerate(lines):
        x = _MARGIN
        y = _MARGIN + row * _CELL_HEIGHT
        for segment in line.render(console):
            for char in segment.text:
                _draw_char(pen, char, segment.style or Style(), x, y)
                x += _CELL_WIDTH * cell_len(char)
    return image


def _draw_char(pen: ImageDraw.ImageDraw, char: str, style: Style, x: int, y: int) -> None:
    foreground, background = _colours(style)
    right = x + _CELL_WIDTH * cell_len(char) - 1
    pen.rectangle((x, y, max(x, right), y + _CELL_HEIGHT - 1), background)
    bar_top = y + 2
    bar_bottom = y + _CELL_HEIGHT - 3
    if char in _BLOCK_OPACITIES:
        colour = _blend(foreground, background, _BLOCK_OPACITIES[char])
        pen.rectangle((x, bar_top, right, bar_bottom), colour)
    elif "▉" <= char <= "▏":  # Each of these is an eighth narrower than the one before.
        eighths = 8 - (ord(char) - ord("█"))
        pen.rectangle((x, bar_top, x + _CELL_WIDTH * eighths // 8 - 1, bar_bottom), foreground)
    elif "\u2800" <= char <= "\u28ff":  # The monospaced font has no Braille, which plots use.
        pen.text((x, y), char, foreground, _font("DejaVuSans"))
    else:
        font = _font("DejaVuSansMono-Bold" if style.bold else "DejaVuSansMono")
        pen.text((x, y), char, foreground, font)


@cache
def _colours(style: Style) -> tuple[Rgb, Rgb]:
    """Return a style's foreground and background, after reverse video and dimming."""
    foreground: Rgb = _THEME.foreground_color
    background: Rgb = _THEME.background_color
    if style.color:
        foreground = style.color.get_truecolor(_THEME)
    if style.bgcolor:
        background = style.bgcolor.get_truecolor(_THEME, foreground=False)
    if style.reverse:
        foreground, background = background, foreground
    return _blend(foreground, background, _DIM_OPACITY if style.dim else 1), background


def _blend(foreground: Rgb, background: Rgb, opacity: float) -> Rgb:
    channels = zip(foreground, background, strict=True)
    return tuple(round(front * opacity + back * (1 - opacity)) for front, back in channels)


@cache
def _font(name: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(f"{name}.ttf", _FONT_SIZE)


if __name__ == "__main__":
    output, *session_and_server = sys.argv[1:]
    render_image(capture_pane(*session_and_server)).save(output)
