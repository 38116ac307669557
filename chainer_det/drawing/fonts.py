"""Finds a font that can write a class name."""

import functools
import itertools
import os
from collections.abc import Iterator
from importlib import metadata

from anyascii import anyascii
from PIL import ImageFont

_BUNDLED = "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"


def legible(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """Returns `text` and a font for it. If no font has its letters, it is spelt in Latin ones."""
    path = _font_for(frozenset(letter for letter in text if not " " <= letter <= "~"))
    return (text, _load(path, size)) if path else (anyascii(text), _load(_default_font(), size))


@functools.cache
def _font_for(letters: frozenset[str]) -> str | None:
    """Finds a font that has both ASCII and these letters."""
    if not letters:
        return _default_font()
    from matplotlib import ft2font  # Slow to import, and most names are ASCII.

    needed = [ord(letter) for letter in (*letters, *"Aa0.")]
    for path in itertools.chain([_default_font()], _installed_fonts()):
        try:
            font = ft2font.FT2Font(path)
        except (OSError, RuntimeError):
            continue
        if font.scalable and all(map(font.get_char_index, needed)):
            return path
    return None


@functools.cache
def _default_font() -> str:
    """Returns the path of Matplotlib's own font, which some distributions move elsewhere."""
    path = metadata.distribution("matplotlib").locate_file(_BUNDLED)
    if os.path.isfile(str(path)):
        return str(path)
    from matplotlib import font_manager

    return font_manager.findfont("DejaVu Sans")


def _installed_fonts() -> Iterator[str]:
    from matplotlib import font_manager

    yield from sorted(font_manager.findSystemFonts())


@functools.lru_cache(128)
def _load(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
