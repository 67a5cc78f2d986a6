from importlib import import_module

import pytest


@pytest.fixture
def dataloader():
    return import_module("benchmarks.dataloader")


@pytest.mark.parametrize("name", ["strings", "tensors_inline"])
def test_both_loaders_are_timed_on_the_same_batches(dataloader, name):
    times = dataloader.seconds(dataloader.CASES[name], 1e-4, 1)
    assert set(times) == {"torch", "ringfeed"}


def test_a_loader_with_other_batches_is_refused(dataloader, monkeypatch):
    def kind_of(side):
        return lambda dataset, **_: dataloader.torch.utils.data.DataLoader(dataset, len(side))

    monkeypatch.setattr(dataloader, "kind_of", kind_of)
    with pytest.raises(SystemExit, match="different batches"):
        dataloader.seconds(dataloader.CASES["ten_batches"], 1e-4, 1)


def test_the_table_has_a_row_for_a_case(dataloader, monkeypatch, capsys):
    monkeypatch.setattr(dataloader, "_in_new_process", lambda call: eval(call, vars(dataloader)))
    dataloader.main(["ten_batches", "loader", "--scale", "0.01", "--repeats", "1"])
    lines = capsys.readouterr().out.splitlines()
    (row,) = (line for line in lines if line.startswith("| Ten batches |"))
    assert sum("first batch" in line for line in lines) == len(dataloader.IN_MEMORY)
    assert all(int(cell.replace(",", "")) > 50 for cell in row.split("|")[-3:-1])
