"""Text from a file stays text in an error."""

import traceback

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import ringfeed
from ringfeed import Hash, Loader, Pad, Stack

NAME = "a\x1b[31m"
MISTAKES = {
    "a null": lambda records: list(Loader(records, 2, tensors=True, num_workers=0)),
    "a null in a worker": lambda records: list(Loader(records, 2, tensors=True, num_workers=1)),
    "Stack": lambda records: Loader(records, 2, tensors={"x": Stack(["s"])}),
    "Pad": lambda records: Loader(records, 2, tensors={"x": Pad("s", fill=0)}),
    "Hash": lambda records: Loader(records, 2, tensors={"x": Hash(["s"], 8)}),
    "bucket_by": lambda records: Loader(records, 2, bucket_by="s"),
    "pack": lambda records: records.pack("s", 4).count(),
    "filter": lambda records: records.filter(pc.field("typo") == 1).head(),
    "schema": lambda records: records.filter(pc.field("typo") == 1).schema,
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_control_characters_in_names_are_escaped(tmp_path, mistake):
    pq.write_table(pa.table({NAME: [1, None], "s": [{NAME: 1}] * 2}), tmp_path / "a.parquet")
    with pytest.raises((TypeError, ValueError)) as caught:
        MISTAKES[mistake](ringfeed.read(tmp_path / "a.parquet"))
    printed = "".join(traceback.format_exception(caught.value))
    assert "\x1b" not in printed and r"a\x1b[31m" in printed
