import numpy as np
import pyarrow as pa
import pytest
import torch

import ringfeed
from helpers.ordinary import quietly, read
from ringfeed_readers import ReadError

X, Y = np.arange(600, dtype="f4").reshape(100, 2, 3), np.arange(100)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_each_array_is_a_column(tmp_path, save):
    save(tmp_path / "a.npz", x=np.asfortranarray(X), y=Y, name=Y.astype(str))
    table, said = read(tmp_path, chunk_bytes=500)
    assert table.column_names == ["x", "y", "name"] and not said
    assert np.array_equal(table["x"].combine_chunks().to_numpy_ndarray(), X)
    assert table["name"].to_pylist() == list(map(str, table["y"].to_pylist()))
    loader = ringfeed.Loader(
        ringfeed.read(tmp_path, columns=["x", "y"]), 100, shuffle=True, tensors=True, num_workers=0
    )
    (batch,) = loader
    assert np.array_equal(batch["x"], X[batch["y"]]) and sorted(batch["y"].tolist()) == Y.tolist()


def test_arrays_that_do_not_belong_together_ask_for_columns(tmp_path):
    np.savez(tmp_path / "a.npz", y_train=Y, y_test=Y[:9])
    with pytest.raises(ReadError, match=r"y_train has 100, y_test has 9.*columns="):
        quietly(tmp_path)
    assert len(quietly(tmp_path, columns=["y_test"])) == 9


def test_objects_are_never_unpickled_and_a_huge_row_is_refused(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", o=np.array([{}]), wide=np.zeros((1, 1 << 20), "u1"))
    with pytest.raises(ReadError, match="never unpickled"):
        quietly(tmp_path, columns=["o"])
    with pytest.raises(ReadError, match="max_record_bytes"):
        quietly(tmp_path, columns=["wide"], max_record_bytes=1000)


def test_a_flipped_bit_is_an_error(tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[1000] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(ReadError, match="CRC"):
        quietly(tmp_path)


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_bfloat16_is_named_with_a_schema_that_reads_its_bits(tmp_path, shape):
    values = torch.arange(-3, 3).reshape(shape).to(torch.bfloat16)
    np.save(tmp_path / "a.npy", values.view(torch.int16).numpy().view("V2"))
    with pytest.raises(ReadError, match="bfloat16") as caught:
        ringfeed.read(tmp_path)
    schema = eval(str(caught.value).split("schema=")[1].partition(" for")[0], {"pa": pa})
    (batch,) = ringfeed.Loader(
        ringfeed.read(tmp_path, schema=schema), 6, tensors=True, num_workers=0
    )
    assert torch.equal(batch["values"].view(torch.bfloat16), values)
