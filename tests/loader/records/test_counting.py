import os
import signal
import subprocess
from contextlib import closing

import pytest

from helpers.processes import children
from helpers.writers import WRITERS, write_parquet, write_tfrecord
from ringfeed import read
from ringfeed.engine.counting import count_chunks, survey
from ringfeed.engine.scheduler import Scheduler
from ringfeed.job import Job
from ringfeed.records.records import plan_of
from ringfeed.workers.processes import open_pool
from ringfeed_readers.formats.parquet.reader import ParquetFormat


def job_of(records):
    return Job.in_file_order(*plan_of(records).ready)


@pytest.mark.parametrize("write_files", WRITERS)
def test_tasks_that_stop_after_each_chunk_count_the_same(tmp_path, monkeypatch, write_files):
    job = job_of(read(write_files(tmp_path, [900, 0, 1, 400])))
    monkeypatch.setattr("ringfeed.engine.counting._TASK_SECONDS", 0)
    shares = []
    done = list(survey(Scheduler(open_pool(job, 0)), 0, lambda s, _: shares.append(s)))
    assert sum(sum(one.rows.values()) for one in done) == 1301
    assert shares == sorted(shares)
    assert shares[0] < shares[-1] == pytest.approx(1, abs=0.01)


def test_metadata_is_counted_with_no_worker_and_no_reading(tmp_path, monkeypatch):
    records = read(write_parquet(tmp_path, [250, 130]))
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr(ParquetFormat, "chunks", None)
    assert records.count() == 380


def test_workers_share_one_file_and_a_death_changes_no_count(tmp_path):
    (tmp_path / "data").mkdir()
    write_tfrecord(tmp_path / "data", [30_000])
    parent = os.getpid()

    def note(batch):
        if os.getpid() != parent:
            (tmp_path / f"pid-{os.getpid()}").touch()
            if [2000] in batch["id"].to_pylist() and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return batch

    job = job_of(read(tmp_path / "data").map_batches(note))
    expected = [[len(batch) for batch in job.source.scan.read(job.table[0])]]
    before = children()
    with closing(Scheduler(open_pool(job, 2))) as scheduler, pytest.warns(match="SIGKILL"):
        assert count_chunks(scheduler, 0) == expected
    assert len(list(tmp_path.glob("pid-*"))) == 3
    assert set(children()) <= set(before)
