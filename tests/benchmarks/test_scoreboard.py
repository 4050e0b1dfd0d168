import json

import pytest

from benchmarks import scoreboard
from tests.evaluate.test_eval import phrases
from tests.support import toy


@pytest.mark.slow
def test_it_prints_gains_and_losses_and_draws_them(tmp_path, monkeypatch, capsys):
    for name, traces in (("alike", phrases()), ("varied", phrases(40, 5000))):
        records = [{"prompt_token_ids": p, "output_token_ids": o} for p, o in traces]
        (tmp_path / name).write_text(json.dumps(records))
    words = [tmp_path / "alike", tmp_path / "varied", "--out", tmp_path, "--target"]
    monkeypatch.setattr("sys.argv", ["", *map(str, [*words, toy.save_tokenizer(tmp_path)])])
    scoreboard.main()
    alike, varied = (row for row in capsys.readouterr().out.splitlines() if "| memory |" in row)
    assert (alike.count("**"), varied.split("|")[-2].count("**")) == (0, 2)
    assert (tmp_path / "scoreboard.png").read_bytes().startswith(b"\x89PNG")
