"""run_python_data, in its real image."""

from textwrap import dedent

import pytest

from tests.harness import Site, serving

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

WORDS = (
    "売上 ひらがな 销售额 銷售 매출 Продажи Πωλήσεις Việt المبيعات ٹیکس מכירות बिक्री "
    "বিক্রয় ਵਿਕਰੀ વેચાણ "
    "விற்பனை అమ్మకాలు ಮಾರಾಟ വിൽപ്പന ยอดขาย ការលក់ ရောင်း ሽያጭ გაყიდვები Վաճառք ₹ 📈"
)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    build = Site(folder, "[sandbox]\nwarm = 0\n[images]\ndata = true").cli("build", timeout=800)
    assert build.returncode == 0, build.stderr
    with serving(folder, None) as rt:
        yield rt.client()


@pytest.fixture(scope="module")
def cell(client):
    workspace = client.open_workspace("run_python_data")

    def run(code, outcome="OK"):
        call = client.call("run_python_data", {"code": dedent(code)}, workspace=workspace)
        assert call.outcome == outcome, call.stderr.decode()
        return call

    run("import pandas as pd, matplotlib.pyplot as plt")
    return run


def test_a_figure_comes_back_from_a_sandbox_that_is_warm(client):
    code = dedent("""
        import os, sys
        print({"numpy", "pandas", "matplotlib.pyplot"} <= sys.modules.keys())
        import glob, matplotlib, numpy, pandas, matplotlib.pyplot as plt
        [fonts] = glob.glob(matplotlib.get_cachedir() + "/fontlist*.json")
        print(os.path.getmtime(fonts) <= os.path.getmtime("/opt/matplotlib") + 1)
        threads = os.listdir("/proc/self/task")
        print(numpy.linalg.det(numpy.eye(300) @ numpy.eye(300)), os.environ["OMP_NUM_THREADS"])
        assert os.listdir("/proc/self/task") == threads
        pandas.Series([1, 4, 9]).plot()
        plt.savefig("saved.svg")
        plt.show()
        """)
    call = client.call("run_python_data", {"code": code})
    assert (call.stdout, call.stderr) == (b"True\nTrue\n1.0 1\n", b"")
    assert call.files.keys() == {"saved.svg", "figure_1.png"}
    assert call.files["figure_1.png"].startswith(b"\x89PNG")


def test_each_figure_comes_back_once(cell):
    assert len(cell("pd.Series([1, 2]).plot()").files) == 1
    assert list(cell("plt.plot([1, 2]); plt.savefig('only.pdf')").files) == ["only.pdf"]
    assert len(cell("figure, axes = plt.subplots(); figure").files) == 1
    assert not cell("plt.plot([1]); plt.close()").files
    assert not cell("plt.plot([1]); 1 / 0", "TOOL_ERROR").files
    call = cell("import PIL.Image; display(PIL.Image.new('RGB', (2, 2))); plt.get_fignums()")
    assert (list(call.files), call.stdout) == (["image_1.png"], b"[Saved as image_1.png]\n[]\n")


def test_a_wide_table_is_shown_whole(cell):
    header, *rows = cell(
        "pd.DataFrame([range(50)] * 100).add_prefix('revenue_')"
    ).stdout.splitlines()
    assert (len(header.split()), len(rows)) == (50, 100)


def test_tables_are_read_and_written_and_statistics_work(cell):
    call = cell("""
        from scipy import stats
        table = pd.DataFrame({"x": [1, 2, 3], "y": [2.5, 4.5, 6.5], "name": ["売", "b", "c"]})
        for kind, path in [("excel", "t.xlsx"), ("parquet", "t.parquet"), ("csv", "t.csv")]:
            getattr(table, "to_" + kind)(path, index=False)
            pd.testing.assert_frame_equal(getattr(pd, "read_" + kind)(path), table)
        print(table.to_markdown().count("|"), stats.linregress(table.x, table.y).slope)
        """)
    assert (call.stdout, call.stderr) == (b"25 2.0\n", b"")


@pytest.mark.parametrize(
    "style", ["", "import seaborn; seaborn.set_theme()", "plt.rcParams['font.family'] = 'serif'"]
)
def test_widely_used_scripts_are_drawn_in_any_style(cell, style):
    def warnings(text):
        return cell(f"""
            with plt.rc_context():
                {style}
                plt.title({text!r}, weight="bold")
                for kind in ("png", "pdf", "svg"):
                    plt.savefig("words." + kind)
            """).stderr.decode()

    assert warnings(WORDS) == ""
    assert "missing from font" in warnings(chr(0x13000 + len(style)))  # Hieroglyphs are not.
