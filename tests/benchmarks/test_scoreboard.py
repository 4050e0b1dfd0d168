import json

import pytest

from benchmarks import scope_gain, scoreboard
from tests.evaluate.test_eval import phrases
from tests.support import toy


@pytest.mark.slow
def test_it_prints_gains_and_losses(tmp_path, monkeypatch, capsys):
    for name, traces in (("alike", phrases()), ("varied", phrases(40, 5000))):
        records = [{"prompt_token_ids": p, "output_token_ids": o} for p, o in traces]
        (tmp_path / name).write_text(json.dumps(records))
    words = [tmp_path / "alike", tmp_path / "varied", "--out", tmp_path, "--target"]
    monkeypatch.setattr("sys.argv", ["", *map(str, [*words, toy.save_tokenizer(tmp_path)])])
    scope_gain.main()
    alike, varied = (row for row in capsys.readouterr().out.splitlines() if "| memory |" in row)
    assert (alike.count("**"), varied.split("|")[-2].count("**")) == (0, 2)


def test_the_scoreboard_is_over_the_stronger_rival_and_marks_each_loss():
    speeds = {"suffix": 1.5, "draft_model": 2, "model": 1.8, "model+memory": 2.2, "memory": 1.6}
    case = {
        "tokens_per_second_per_gpu": speeds | {"memory beside draft_model": 2.1},
        "running_requests": {"suffix": 16, "draft_model": 11},
        "load": {"batch_size": 16},
        "best": {"model+memory": {"replicas": 2}},
    }
    ours = ["**0.90**", "1.10", "**0.80**", "1.05"]
    assert scoreboard.row_of(case) == ["16", "16 and 11", "1.50", "2.00", *ours, "2"]
