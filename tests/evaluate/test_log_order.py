"""A folder of logs is replayed in the order in which its traffic ran."""

import gzip
import json
import logging.handlers
import os

import pytest

from starsd_vllm.evaluate.logs.reader import read_logs


def line(number, **fields):
    return json.dumps({"prompt_token_ids": [1], "output_token_ids": [number], **fields})


@pytest.fixture
def order(renderer, tmp_path):
    """The numbers of the answers in the test's folder, as they are replayed."""

    def order(**options):
        with read_logs([str(tmp_path)], renderer, **options) as logs:
            return [trace.output[0] for conversation in logs.main for trace in conversation]

    return order


def test_pythons_rotated_logs(order, tmp_path):
    handler = logging.handlers.RotatingFileHandler(tmp_path / "a.log", maxBytes=120, backupCount=99)
    for number in range(30):
        handler.emit(logging.makeLogRecord({"msg": line(number)}))
    handler.close()
    assert order() == list(range(30))
    assert order(max_turns=3) == [0, 1, 2]


@pytest.mark.parametrize(
    "names",
    [
        "part-2.jsonl part-9.jsonl.gz part-10.jsonl",
        "2026/9/30.jsonl 2026/10/1.jsonl 2027/1/1.jsonl",
        "vllm.log.10.gz vllm.log.2.gz vllm.log.1 vllm.log",
        "vllm.log-20261231.gz vllm.log-20270101 vllm.log",
        "vllm.log.2026-12-31 vllm.log.2027-01-01 vllm.log",
        "0.log.20261231-235900.gz 0.log 1.log.20270101-000100 1.log",
        "log.jsonl.08 log.jsonl.09 log.jsonl.10",
    ],
)
def test_the_numbers_in_names_count_for_more_than_the_times_of_copies(order, tmp_path, names):
    for number, name in enumerate(names.split()):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data = line(number).encode()
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        os.utime(path, (0, 1000 - number))
    assert order() == list(range(len(names.split())))


def test_unrelated_names_go_by_the_times_of_their_files(order, tmp_path):
    for number, name in enumerate(["wednesday", "thursday", "friday"]):
        (tmp_path / name).write_text(line(number))
        os.utime(tmp_path / name, (0, 1000 + number))
    assert order() == [0, 1, 2]


def test_a_record_without_a_time_does_not_undo_the_others_order(order, tmp_path):
    (tmp_path / "1").write_text("\n".join([line(3, time=20), line(4, time=20), line(5, time=30)]))
    (tmp_path / "2").write_text("\n".join([line(0, time=10), line(1), line(2, time=11)]))
    assert order() == list(range(6))


def test_the_logs_of_engines_that_ran_together_are_interleaved_across_a_new_year(order, tmp_path):
    times = ["12-31 23:59:58", "12-31 23:59:59", "01-01 00:00:00", "01-01 00:00:01"]
    for number, time in enumerate(times):
        prefix = f"(APIServer pid=1) INFO {time} [request_logger.py:1] Generated response c{number}"
        with (tmp_path / f"engine-{1 - number % 2}.log").open("a") as file:
            print(f"{prefix} details: output_token_ids: [{number}]", file=file)
            print(f"{prefix}: output: 'A', finish_reason: stop", file=file)
    assert order() == [0, 1, 2, 3]
