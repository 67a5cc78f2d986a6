"""One contender on one workload, in a fresh process."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..peers import PEERS
from ..workloads import WORKLOADS, Workload
from ..workloads.checks import Mismatch
from ..workloads.common import S3_ENDPOINT
from . import fifo, s3
from .checksum import Checksum, checksum
from .measure import measure

RINGFEED = "ringfeed"
CHECK = "check"
ROOT = Path(__file__).parents[2]  # where trials run, so that any interpreter finds this package

# The data is local: no library may call home, or look for cloud credentials.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "SCARF_NO_ANALYTICS": "true",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}

_ORACLE_CODE = ("workloads/oracles.py", "harness/checksum.py", "workloads/common.py")


class TrialError(Exception):
    """A trial crashed, or a contender delivered other rows than the files hold."""


def missing(modules: Iterable[str]) -> str | None:
    """Why the modules can't all be imported, if they can't."""
    for module in modules:
        package, _, _ = module.partition(".")
        if not (find_spec(package) and find_spec(module)):
            return f"{module} isn't installed (pip install -r benchmarks/requirements.txt)"
    return None


def run(
    contender: str,
    workload: Workload,
    data: Path,
    seconds: float,
    *,
    memory: bool = True,
    whole_epochs: bool = False,
    check: bool = False,
) -> dict[str, Any]:
    """The result of `RINGFEED`, a peer or `CHECK`. Nothing of the trial outlives this call.

    With `check`, a contender that has been timed then has an epoch checked, as `CHECK` does.
    """
    files = workload.files(data.resolve())
    timing = {"seconds": seconds, "memory": memory, "whole_epochs": whole_epochs}
    with (
        tempfile.TemporaryDirectory() as scratch,
        offering(workload, files, Path(scratch)) as (paths, variables),
    ):
        return in_fresh_process(
            [sys.executable, "-m", "benchmarks.harness.trial"],
            [contender, workload.name, files, paths, timing, check],
            variables,
            title=f"{workload.name}, {contender}",
        )


def environment(variables: dict[str, str], scratch: str) -> dict[str, str]:
    """A trial's variables, which keep it offline and its temporary files in `scratch`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return {**inherited, **OFFLINE, **variables, "TMPDIR": scratch, "HF_HOME": scratch}


def in_fresh_process(
    command: list[str], arguments: list[Any], variables: dict[str, str], *, title: str
) -> dict[str, Any]:
    """Run a command offline. It is given `arguments` as JSON, and a file for its JSON result."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        result = Path(scratch, "result.json")
        process = subprocess.Popen(
            [*command, json.dumps(arguments), result],
            cwd=ROOT,
            env=environment(variables, scratch),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status:
            log.seek(0)
            output = log.read().decode(errors="replace")
            raise TrialError(f"{title}: exit status {status}\n{output}")
        return json.loads(result.read_text())


@contextmanager
def offering(
    workload: Workload, files: list[str], scratch: Path
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The paths that a contender reads, and the environment variables that it needs for them.

    What serves them runs in this process, so no contender is charged for its CPU time or memory.
    """
    if workload.via == "fifo":
        with fifo.feeding(path := scratch / f"pipe{workload.suffix}", files):
            yield [str(path)], {}
    elif workload.via == "s3":
        objects = {Path(path).name: path for path in files}
        with s3.serving(objects) as endpoint:
            yield [f"s3://{s3.BUCKET}/{key}" for key in objects], {S3_ENDPOINT: endpoint}
    else:
        yield files, {}


def verify(workload: Workload, batches: Any, files: list[str]) -> int:
    """Compare an epoch with an independent reading of the files, and return its row count."""
    if workload.check:
        try:
            return workload.run_check(batches, files)
        except Mismatch as error:
            raise TrialError(str(error)) from None
    delivered = checksum(batches, ordered=not workload.shuffled)
    expected = _expected(workload, files)
    if delivered != expected:
        raise TrialError(f"Checksum mismatch: delivered {delivered}, the files hold {expected}.")
    return delivered.rows


def _expected(workload: Workload, files: list[str]) -> Checksum:
    """The oracles are slow, so their answer is kept until the files or their code change."""
    package = Path(__file__).parents[1]
    code = [package / name for name in _ORACLE_CODE]
    key = [workload.shuffled, *(zlib.crc32(path.read_bytes()) for path in code)]
    key += [os.stat(path).st_mtime_ns for path in files]
    note = Path(files[0]).with_name(f".{workload.name}.checksum")
    with suppress(FileNotFoundError, json.JSONDecodeError):
        kept = json.loads(note.read_text())
        if kept.pop("key") == key:
            return Checksum(**kept)
    expected = checksum(workload.expected(files), ordered=not workload.shuffled)
    note.write_text(json.dumps(asdict(expected) | {"key": key}))
    return expected


def _perform(
    contender: str,
    name: str,
    files: list[str],
    paths: list[str],
    timing: dict[str, Any],
    check: bool,
) -> dict[str, Any]:
    workload = WORKLOADS[name]
    if contender in PEERS:
        epoch = PEERS[contender].build(workload, paths)
        outcome = asdict(measure(epoch, **timing))
        if check:
            outcome["rows"] = verify(workload, epoch(), files)
        return outcome
    with workload.loader(paths) as loader:
        outcome = {} if contender == CHECK else asdict(measure(lambda: loader, **timing))
        if contender == CHECK or check:
            outcome["rows"] = verify(workload, loader, files)
        return outcome


if __name__ == "__main__":
    arguments, result = sys.argv[1:]
    Path(result).write_text(json.dumps(_perform(*json.loads(arguments))))
    os._exit(0)  # a peer that was stopped in mid-epoch may never shut down by itself
