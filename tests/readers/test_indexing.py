"""The threads that index one file. What a shuffle makes of an index is tested with the loader."""

import os
import threading

from ringfeed_readers import indexing
from ringfeed_readers.scan import open_scan


def test_spare_threads_read_each_stripe_once_and_change_no_chunk(tmp_path, monkeypatch):
    (path := tmp_path / "a.csv").write_text("id,text\n" + '1,"a\nb"\n' * 5000)
    scan, starts, all_are_read = open_scan(path), [], threading.Event()
    expected = list(range(4000, path.stat().st_size, 4000))
    (alone,) = indexing.Indexer(scan.reader, scan.chunks, scan.splits(), 1000).run()

    def sendfile(to, source, start, count):
        starts.append(start)
        if len(starts) == len(expected):
            all_are_read.set()

    def late_chunks(split):
        assert all_are_read.wait(30)
        return scan.chunks(split)

    monkeypatch.setattr(indexing, "_STRIPE_BYTES", 4000)
    monkeypatch.setattr(os, "sendfile", sendfile)
    (shared,) = indexing.Indexer(scan.reader, late_chunks, scan.splits(), 1000).run(threads=4)
    assert sorted(starts) == expected
    assert shared.index.places == alone.index.places and len(alone.index) > 30
