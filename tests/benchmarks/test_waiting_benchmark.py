import re
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def waiting():
    return import_module("benchmarks.waiting")


def batches(order):
    return [{"id": torch.arange(64) + 64 * number} for number in order]


def test_it_prints_a_row_for_each_loader(waiting, capsys):
    waiting.main(["5ms_busy", "--steps=4", "--workers=1"])
    output = capsys.readouterr().out
    for title in ("ringfeed, `map_batches`", "ringfeed, `transform`", "DataLoader"):
        figures = r"[\d.]+% \| [\d.,]+ \| [\d.,]+ \| (met|\*\*missed\*\*)"
        assert re.search(rf"^\| `5ms_busy` \| {title} \| {figures} \|$", output, re.MULTILINE)


def test_all_between_the_steps_counts_but_not_the_first_burst(waiting, monkeypatch):
    clock = SimpleNamespace(now=0)

    def sleep(seconds):
        clock.now += seconds

    class Slow:
        def __iter__(self):
            sleep(100)
            for batch in batches(range(4)):
                sleep(1)
                yield batch
            sleep(10)

    fake = SimpleNamespace(perf_counter=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(waiting, "time", fake)
    case = waiting.Case(1000, steps_per_epoch=2, steps_per_window=1, batches_per_step=2)
    result = waiting.train(Slow(), case, epochs=2)
    assert result == waiting.Waiting([2, 112, 2, 10], loop_seconds=4126, batches=6)


@pytest.mark.parametrize("order", [[0], [0, 0], [0, 1, 1], [0, 1, 1, 0]])
def test_a_lost_or_repeated_row_is_an_error(waiting, order):
    case = waiting.Case(0, steps_per_epoch=1, steps_per_window=1, batches_per_step=2)
    with pytest.raises(waiting.WrongRowsError):
        waiting.train(batches(order), case, epochs=1)


@pytest.mark.parametrize(
    ("wait", "loop", "met"), [(0.009, 1, True), (0.011, 1, False), (0.0004, 0.005, True)]
)
def test_the_target_is_the_laxer_of_its_two_limits(waiting, wait, loop, met):
    assert waiting.Waiting([wait], loop, batches=1).within_target == met


@pytest.mark.parametrize(
    ("name", "cores", "cpu"),
    [("1s_sleep", 2, 0.9), ("1s_busy", 2, 0.45), ("1s_busy", 8, 0.9), ("burst_busy", 2, 0.045)],
)
def test_a_busy_step_takes_a_core_from_the_workers(waiting, name, cores, cpu):
    case = waiting.CASES[name]
    assert case.cpu_seconds_per_row(2, cores) * case.rows_per_step == pytest.approx(cpu)
