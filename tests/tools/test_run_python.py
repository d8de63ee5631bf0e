"""run_python runs code as a notebook would."""

from textwrap import dedent

import pytest

from tests.harness import serving


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("notebook"), "[sandbox]\nwarm = 2\n") as rt:
        yield rt.client()


@pytest.fixture(scope="module")
def cell(client):
    workspace = client.open_workspace()
    return lambda code, **more: client.call(
        "run_python", {"code": dedent(code)}, workspace=workspace, **more
    )


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("6*7", "42\n"),
        ("1\n'é' # the last one only\n\n", "'é'\n"),
        ("\ufeffx = 0\r\n(x,\r\n 2)\r\n", "(0, 2)\n"),
        ("0", "0\n"),
        ("None", ""),
        ("print('once')", "once\n"),
        ("'é' ;  # hidden", ""),
        ("x = 1; x  # shown;", "1\n"),
        ("if True:\n    1", ""),
        ("# nothing", ""),
        ("display(1, None)\ndisplay({'a': range(2)})", "1\nNone\n{'a': range(0, 2)}\n"),
        ("from __future__ import annotations\ndef f(a: later): return 1\nf(0)", "1\n"),
        pytest.param(f"print({'+'.join(['1'] * 1500)})", "1500\n", id="deep"),
        ("import asyncio\nawait asyncio.sleep(0, 3)", "3\n"),
        ("import asyncio\nasyncio.run(asyncio.sleep(0, 4))", "4\n"),
        ("import asyncio\nt = asyncio.create_task(asyncio.sleep(0, 5))\nawait t", "5\n"),
        (
            "import asyncio as a\nawait a.sleep(0, 1) + a.run(a.sleep(0, 2)) + await a.sleep(0, 3)",
            "6\n",
        ),
        ("import asyncio\nasync with asyncio.Lock():\n    print(7)", "7\n"),
    ],
)
def test_a_cell_prints_what_a_notebook_would(cell, code, printed):
    call = cell(code)
    assert (call.outcome, call.stdout.decode(), call.stderr) == ("OK", printed, b"")


def test_errors_show_only_the_programs_frames(cell):
    call = cell("import asyncio\nawait asyncio.sleep(0)\n1 / 0")
    assert (call.outcome, call.stderr.count(b"  File ")) == ("TOOL_ERROR", 1)
    assert b"line 3" in call.stderr
    assert b"subprocess" in cell("!ls").stderr
    assert b"subprocess" not in cell("1 +").stderr


def test_a_task_can_be_awaited_in_a_later_call(cell):
    cell("import asyncio as a\nlater = a.create_task(a.sleep(0.05, 8))\nawait a.sleep(0)")
    assert cell("await later").stdout == b"8\n"


def test_a_picture_comes_back_as_a_file(cell):
    call = cell("""
        class Picture:
            def _repr_svg_(self): return "<svg/>"
        display(Picture())
        Picture()
        """)
    assert dict(call.files) == {"image_1.svg": b"<svg/>", "image_2.svg": b"<svg/>"}
    assert call.stdout == b"[Saved as image_1.svg]\n[Saved as image_2.svg]\n"


def test_files_next_to_the_program_are_in_the_work_folder_also_for_a_spawned_process(client):
    code = dedent("""
        import inspect, multiprocessing, pathlib
        HERE = pathlib.Path(__file__).parent
        class Shown: pass
        def read(name): return (HERE / name).read_text()
        if __name__ == "__main__":
            for method in ("spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    (HERE / method).write_text(pool.apply(read, ["in.txt"]))
            print(inspect.getsource(Shown), end="")
            assert "def read" in inspect.getsource(inspect.getmodule(Shown))
        """)
    call = client.call("run_python", {"code": code}, files={"in.txt": b"sent"})
    assert (call.stdout, call.stderr) == (b"class Shown: pass\n", b"")
    assert dict(call.files) == {"spawn": b"sent", "forkserver": b"sent"}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_pool_can_use_what_earlier_calls_defined(cell, method):
    cell("import math\npower = math.isqrt(4)\ndef raised(x): return x**power")
    call = cell(f"""
        import concurrent.futures as futures, multiprocessing
        context = multiprocessing.get_context("{method}")
        with context.Pool(1) as pool, futures.ProcessPoolExecutor(1, context) as executor:
            print(pool.map(raised, [3]), executor.submit(raised, 4).result())
        """)
    assert (call.stdout, call.stderr) == (b"[9] 16\n", b"")


def test_a_file_left_outside_the_work_folder_is_named_once(client, cell):
    note = "Not returned: '/tmp/out.txt'. To return a file, save it under /tmp/work."
    code = "open('/tmp/out.txt', 'w').close(); open('/tmp/.cached', 'w').close()"
    assert list(client.call("run_python", {"code": code}).notes) == [note]
    assert list(client.call("run_shell", {"command": "touch /tmp/out.txt"}).notes) == [note]
    assert list(cell(code).notes) == [note]
    assert not cell("open('/tmp/work/out.txt', 'w').close()").notes


def test_awaiting_code_that_times_out_does_not_go_on_in_a_later_call(cell):
    cell("import asyncio\nn = 0\nawait asyncio.sleep(0)")
    endless = "while True:\n    n += await asyncio.sleep(0.01, 1)"
    assert cell(endless, timeout=0.3).outcome == "TIMEOUT"
    assert cell("seen = n\nawait asyncio.sleep(0.05)\nn - seen").stdout == b"0\n"
