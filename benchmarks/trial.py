"""One contender on one workload, in a fresh process."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .checksum import checksum
from .measure import measure
from .peers import PEERS
from .workloads import WORKLOADS, Workload

RINGFEED = "ringfeed"
CHECK = "check"

# The data is local: no library may call home, or look for cloud credentials.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class TrialError(Exception):
    """A trial crashed, or ringfeed delivered other rows than the files hold."""


def run(contender: str, workload: Workload, data: Path, seconds: float) -> dict[str, Any]:
    """The result of `RINGFEED`, a peer or `CHECK`. Nothing of the trial outlives this call."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        result = Path(scratch, "result.json")
        arguments = [contender, workload.name, data.resolve(), seconds, result]
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.trial", *map(str, arguments)],
            cwd=Path(__file__).parents[1],
            env={**os.environ, **OFFLINE, "TMPDIR": scratch, "HF_HOME": scratch},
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
            raise TrialError(f"{workload.name}, {contender}: exit status {status}\n{output}")
        return json.loads(result.read_text())


def verify(workload: Workload, batches: Any, files: list[str]) -> int:
    """Compare an epoch with an independent reading of the files, and return its row count."""
    delivered = checksum(batches, ordered=not workload.shuffled)
    expected = checksum(workload.expected(files), ordered=not workload.shuffled)
    if delivered != expected:
        raise TrialError(f"Checksum mismatch: delivered {delivered}, the files hold {expected}.")
    return delivered.rows


def _perform(contender: str, workload: Workload, data: Path, seconds: float) -> dict[str, Any]:
    files = workload.files(data)
    if contender in PEERS:
        return asdict(measure(PEERS[contender].build(workload, files), seconds))
    with workload.loader(files) as loader:
        if contender == CHECK:
            return {"rows": verify(workload, loader, files)}
        return asdict(measure(lambda: loader, seconds))


if __name__ == "__main__":
    contender, name, data, seconds, result = sys.argv[1:]
    outcome = _perform(contender, WORKLOADS[name], Path(data), float(seconds))
    Path(result).write_text(json.dumps(outcome))
    os._exit(0)  # a peer that was stopped in mid-epoch may never shut down by itself
