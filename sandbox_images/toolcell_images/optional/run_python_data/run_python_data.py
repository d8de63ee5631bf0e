"""run_python, with the data libraries imported before the call. Its modules are sent along."""

# mypy: disable-error-code="import-not-found, import-untyped, misc"

import gc
import io
import os
import shutil

from run_python import run_python

__all__ = ["run_python"]

# For characters that the chosen font lacks. matplotlib's own has Latin, Greek and Cyrillic.
_FALLBACK_FONTS = (
    *("DejaVu Sans", "WenQuanYi Micro Hei"),  # The second has Chinese, Japanese and Korean.
    *("Noto Sans Arabic", "Noto Sans Hebrew", "Noto Sans Devanagari", "Noto Sans Bengali"),
    *("Noto Sans Gurmukhi", "Noto Sans Gujarati", "Noto Sans Oriya", "Noto Sans Tamil"),
    *("Noto Sans Telugu", "Noto Sans Kannada", "Noto Sans Malayalam", "Noto Sans Sinhala"),
    *("Noto Sans Thai", "Noto Sans Lao", "Noto Sans Khmer", "Noto Sans Myanmar"),
    *("Noto Sans Ethiopic", "Noto Serif Tibetan", "Symbola"),
)


def _add_fallback_fonts() -> None:
    """Listing them in `font.family` would not do: styles, seaborn and programs overwrite that."""
    from matplotlib.font_manager import FontProperties, fontManager

    fallbacks = [fontManager.findfont(FontProperties([name])) for name in _FALLBACK_FONTS]
    find = fontManager._find_fonts_by_props
    fontManager._find_fonts_by_props = lambda *args, **kwargs: [*find(*args, **kwargs), *fallbacks]


def _warm() -> None:
    # The image has the list of fonts, but matplotlib accepts only a folder that it can write to.
    shutil.copytree(
        "/opt/matplotlib", os.path.expanduser("~/.cache/matplotlib"), dirs_exist_ok=True
    )
    import pandas
    from matplotlib import pyplot

    _add_fallback_fonts()
    # Reading, plotting and saving each import more when first used.
    pandas.read_csv(io.StringIO("x,y\n1,2\n2,3")).plot().figure.savefig(io.BytesIO())
    pyplot.close("all")
    # Else the collection that ends each call would walk all of these libraries.
    gc.collect()
    gc.freeze()


_warm()
