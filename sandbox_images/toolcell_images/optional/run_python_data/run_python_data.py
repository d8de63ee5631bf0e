"""run_python, with the data libraries imported before the call. Its module is sent along."""

# mypy: disable-error-code="import-not-found, import-untyped, misc"

import gc
import io
import os

# Outside the work folder, whose files come back to the caller.
os.environ["MPLCONFIGDIR"] = "/tmp/.toolcell/matplotlib"


def _warm() -> None:
    import matplotlib

    # Set here and not by MPLBACKEND, since a subprocess could not import it.
    matplotlib.use("module://figures_as_files")
    import pandas
    from matplotlib import pyplot

    # Reading, plotting and saving each import more when first used.
    pandas.read_csv(io.StringIO("x,y\n1,2\n2,3")).plot().figure.savefig(io.BytesIO())
    pyplot.close("all")
    # Else the collection that ends each call would walk all of these libraries.
    gc.collect()
    gc.freeze()


_warm()

from run_python import run_python  # noqa: E402

__all__ = ["run_python"]
