"""A matplotlib backend on which showing a figure saves it, since a sandbox has no screen."""

# mypy: disable-error-code="import-not-found, import-untyped, misc"

import itertools
import os

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg


class _Saver(FigureManagerBase):
    def show(self) -> None:
        names = (f"figure_{number}.png" for number in itertools.count(1))
        self.canvas.figure.savefig(next(name for name in names if not os.path.exists(name)))

    @classmethod
    def pyplot_show(cls, *, block: bool | None = None) -> None:
        from matplotlib import pyplot

        for number in pyplot.get_fignums():
            pyplot.figure(number).canvas.manager.show()
        pyplot.close("all")


class FigureCanvas(FigureCanvasAgg):
    manager_class = _Saver
