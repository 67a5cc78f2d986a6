"""How well a shuffle mixes files that can be read only from their start."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ringfeed import Loader, mix, read
from ringfeed.order import rules
from ringfeed.order import rules as quality

BUFFER = 64 << 10


def write_shards(folder, sizes, suffix=".csv"):
    """Each row holds its file's number, and its place in that file from 0 to 1."""
    for number, size in enumerate(sizes):
        rows = [{"file": number, "place": (row + 0.5) / size} for row in range(size)]
        path = folder / f"{number:03}{suffix}"
        if suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=size // 4)
        elif suffix == ".jsonl":
            path.write_text("".join(f"{row}\n".replace("'", '"') for row in rows))
        else:
            lines = (f"{row['file']},{row['place']:.6f}\n" for row in rows)
            path.write_text("file,place\n" + "".join(lines))
    return folder


def epoch_of(folder, column, buffer=BUFFER, epoch=0, **options):
    loader = Loader(
        read(folder), 256, shuffle=True, shuffle_buffer_bytes=buffer, num_workers=0, **options
    )
    loader.set_epoch(epoch)
    return np.concatenate([batch[column].to_numpy().copy() for batch in loader])


def correlation_with_step(values):
    return np.corrcoef(np.arange(len(values)), values)[0, 1]


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize(
    "sizes", [[8000] * 10 + [2000] * 10, [80_000] + [2000] * 10], ids=["ten large", "one large"]
)
def test_each_tenth_of_an_epoch_holds_the_rare_classes_in_proportion(tmp_path, sizes, epoch):
    is_rare = epoch_of(write_shards(tmp_path, sizes), "file", epoch=epoch) >= len(sizes) - 10
    for tenth in np.array_split(is_rare, 10):
        assert tenth.mean() == pytest.approx(0.2, abs=0.05)


def test_openings_are_staggered_where_there_are_more_files_than_are_open(tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "_MOST_OPEN", 8)
    places = epoch_of(write_shards(tmp_path, [3000] * 48), "place", buffer=16 << 10)
    assert correlation_with_step(places) < 0.25
    # Files that opened together would send the mean from 0 to 1 and back, six times.
    middle = np.array_split(places, 30)[5:-5]
    assert all(0.35 < part.mean() < 0.65 for part in middle)


def test_row_groups_are_shuffled_however_many_files_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "_MOST_OPEN", 4)
    write_shards(tmp_path, [400] * 130, ".parquet")
    loader = Loader(read(tmp_path), 256, shuffle=True, shuffle_buffer_bytes=1, num_workers=0)
    table = pa.Table.from_batches(list(loader))
    _, first_rows = np.unique(table["file"].to_numpy(), return_index=True)
    assert len(table) == 130 * 400
    assert (table["place"].to_numpy()[first_rows] > 0.25).mean() > 0.5


@pytest.fixture
def judged_though_small(monkeypatch):
    monkeypatch.setattr(quality, "_LARGE_DATA", 0)


def test_files_that_are_all_walked_side_by_side_get_one_warning(tmp_path, judged_though_small):
    records = read(write_shards(tmp_path, [5000] * 16))
    loader = Loader(records, 256, shuffle=True, shuffle_buffer_bytes=BUFFER, num_workers=0)
    with pytest.warns(UserWarning, match="from start to end side by side") as caught:
        list(loader), list(loader)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("sizes", "suffix", "buffer"),
    [
        ([5000] * 16, ".jsonl", BUFFER),
        ([160] * 512, ".csv", BUFFER),
        ([5000] * 16, ".csv", 2 << 20),
    ],
    ids=["another format", "more files", "a larger buffer"],
)
def test_each_remedy_works_and_ends_the_warning(
    tmp_path, judged_though_small, sizes, suffix, buffer
):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        places = epoch_of(write_shards(tmp_path, sizes, suffix), "place", buffer)
    assert abs(correlation_with_step(places)) < 0.3


def test_windows_give_up_what_the_open_files_of_many_sources_take(tmp_path):
    (tmp_path / "a.txt.zst").write_bytes(pa.compress(b"row\n", "zstd", asbytes=True))

    def windows_of(sources):
        mixed = mix([read(tmp_path)] * sources, [1] * sources)
        loader = Loader(mixed, 8, shuffle=True, steps_per_epoch=1)
        return sum(source.window_bytes for source in loader._feeder.job.rules.sources) >> 20

    assert [windows_of(sources) for sources in (4, 64, 128)] == [256, 192, 128]
