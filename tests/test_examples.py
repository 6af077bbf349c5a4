"""The examples run, and print what they say they do."""

import asyncio
from pathlib import Path

from examples import own_model


def test_own_model_gives_the_same_answer_on_a_hit(capsys):
    asyncio.run(own_model.main())
    lines = [
        line.split(" of 101 prompt tokens reused: ")
        for line in capsys.readouterr().out.splitlines()
    ]
    assert [int(reused) for reused, _ in lines] == [0, 100, 100, 100]
    assert lines[0][1] == lines[1][1] != lines[2][1]
    assert len(Path(own_model.__file__).read_text().splitlines()) < 100
