"""A matplotlib backend on which showing a figure saves it, since a sandbox has no screen."""

# mypy: disable-error-code="import-not-found, import-untyped, misc"

import sys
from typing import Any

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from toolcell_notebook.images import save_figure


class _Saver(FigureManagerBase):
    def show(self) -> None:
        save_figure(self.canvas.figure)

    @classmethod
    def pyplot_show(cls, *, block: bool | None = None) -> None:
        from matplotlib import pyplot

        for number in pyplot.get_fignums():
            save_figure(pyplot.figure(number))
        pyplot.close("all")


class FigureCanvas(FigureCanvasAgg):
    manager_class = _Saver
    was_saved = False

    def print_figure(self, *args: Any, **kwargs: Any) -> Any:
        self.was_saved = True
        return super().print_figure(*args, **kwargs)


def finish_call(*, save: bool) -> None:
    """Closes every figure, as a notebook does. With `save`, first saves those that never were.

    A failed call saves none: they may be half drawn, and after a timeout there is no time to.
    """
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        try:
            for figure in map(pyplot.figure, pyplot.get_fignums()):
                if save and figure.axes and not getattr(figure.canvas, "was_saved", True):
                    save_figure(figure)
        finally:
            pyplot.close("all")
