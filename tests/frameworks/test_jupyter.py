"""Interrupting and running cells again, on a real kernel."""

import pytest
from jupyter_client.manager import start_new_kernel

from helpers.processes import children, is_alive, wait_until
from helpers.writers import write_lines

SET_UP = """
import gc, os, pathlib, time
import ringfeed, ringfeed.report.progress

gc.disable()  # nothing may wait for a collection
ringfeed.report.progress.DELAY_SECONDS = 0
rows = ringfeed.read({data!r})

def hang(batch=None, path={signal!r}):
    pathlib.Path(path).touch()
    time.sleep(600)
"""


class Notebook:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(cwd=folder)
        self.pid, self.signal = self.manager.provisioner.pid, folder / "hanging"

    def run(self, code):
        """A cell's messages."""
        messages = []
        reply = self.client.execute_interactive(code, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return messages

    def interrupt(self, code):
        """Stop a cell once it hangs, and give the workers that it had."""
        self.signal.unlink(missing_ok=True)
        self.client.execute(code, stop_on_error=False)
        wait_until(self.signal.exists)
        workers = children(self.pid)
        self.manager.interrupt_kernel()
        assert self.client.get_shell_msg(timeout=120)["content"]["ename"] == "KeyboardInterrupt"
        assert workers
        return workers


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    notebook = Notebook(folder)
    try:
        data = write_lines(folder / "data", [500])
        notebook.run(SET_UP.format(data=str(data), signal=str(notebook.signal)))
        yield notebook
    finally:
        notebook.client.stop_channels()
        notebook.manager.shutdown_kernel(now=True)


def test_records_show_as_html_and_text(kernel):
    (result,) = (m["content"] for m in kernel.run("rows") if m["msg_type"] == "execute_result")
    assert "<table>" in result["data"]["text/html"]
    assert '"4 xxxx"' in result["data"]["text/plain"]


def test_a_count_draws_a_bar_and_then_clears_it(kernel):
    messages = kernel.run("ringfeed.read('data').count()")
    first, *_, last = (m["content"] for m in messages if m["msg_type"].endswith("display_data"))
    assert "<progress" in first["data"]["text/html"]
    assert last["transient"] == first["transient"]
    assert not any(last["data"].values())
    assert "stream" not in {message["msg_type"] for message in messages}


@pytest.mark.parametrize(
    "cell",
    [
        "rows.map_batches(hang, schema=rows.schema).count()",
        "loader = ringfeed.Loader(rows, 4, transform=hang, num_workers=1)\nlist(loader)",
        "for batch in ringfeed.Loader(rows, 4, num_workers=1): hang()",
    ],
    ids=["count", "waiting", "training"],
)
def test_an_interrupted_cell_leaves_no_workers(kernel, cell):
    kernel.interrupt(cell)
    assert children(kernel.pid) == []


def test_running_a_cell_again_stops_the_last_runs_workers(kernel):
    cell = "loader = ringfeed.Loader(rows, 4, num_workers=1)\nfor batch in loader: {}"
    (first,) = kernel.interrupt(cell.format("hang()"))
    kernel.run(cell.format("break"))
    (second,) = children(kernel.pid)
    kernel.run("del loader")
    assert not is_alive(first)
    assert not is_alive(second)
