import os

import pytest

from starsd_vllm.models.loading import num_cpus

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "450000 100000\n"}, 4),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({**V1, "cpu/cpu.cfs_quota_us": "-1\n"}, 64),
        ({**V1, "cpu/cpu.cfs_quota_us": "600000\n"}, 6),
    ],
)
def test_a_containers_limit_counts_in_whole_cpus(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert num_cpus(tmp_path) == expected
