import re

import numpy as np
import pytest


def test_buckets_and_packing_leave_little_padding_on_few_chats(no_workers):
    from benchmarks.sequences.padding import padding_table

    plain, _, budgeted, packed = map(float, re.findall(r"([\d.]+)%", padding_table([2000])))
    assert plain > 60 and budgeted < 5 and packed < 5


def test_the_check_of_chats_sees_a_changed_label_and_a_lost_row():
    from benchmarks.workloads.checks import Mismatch, padded_chats

    due = [{"input_ids": [4, 5], "labels": [-100, 5]}, {"input_ids": [6], "labels": [6]}]
    ids, labels = np.array([[6, 0], [4, 5]]), np.array([[6, -100], [-100, 5]])
    assert padded_chats([{"input_ids": ids, "labels": labels}], due) == 2
    for wrong_ids, wrong_labels in [(ids, ids), (ids, labels - (ids == 5)), (ids[1:], labels[1:])]:
        with pytest.raises(Mismatch):
            padded_chats([{"input_ids": wrong_ids, "labels": wrong_labels}], due)
