"""Conversations are found in a log as they were written into it."""

import random

import pytest

from kvgrove.replay.callers import AGENT
from kvgrove.replay.conversations import SamplingCaller, find_conversations
from tests.replay.support import common_prefix, json_lines, read

SYSTEM = list(range(1000, 1064))


def found(rows, output_token_s=0.0):
    return find_conversations(read(json_lines(rows)), AGENT, output_token_s)


def test_interleaved_conversations_are_told_apart():
    rng, rows, expected = random.Random(0), [], []
    for number in range(20):
        history, time_s, turns = [*SYSTEM, number], number, []
        for _ in range(rng.randint(1, 6)):
            prompt = history + [rng.randrange(999) for _ in range(rng.randint(1, 40))]
            output, pause_s = rng.randint(1, 30), rng.randint(1, 20)
            rows.append({"time_s": time_s, "prompt": prompt, "output_length": output})
            turns.append((len(prompt), output, pause_s))
            history, time_s = prompt + [7] * output, time_s + output / 2 + pause_s
        expected.append(turns)
    rng.shuffle(rows)
    conversations, outputs, pauses = found(rows, output_token_s=0.5)
    assert (outputs, pauses) == (len(rows), len(rows) - 20)
    for conversation, turns in zip(conversations, expected, strict=True):
        assert conversation.turns[:-1] == turns[:-1]
        assert conversation.turns[-1][:2] == turns[-1][:2]
        assert conversation.shared_tokens == len(SYSTEM)


def test_a_traces_partial_block_does_not_end_a_conversation():
    rows = [
        {"input_length": 20, "hash_ids": [1, 2, 3]},
        {"input_length": 30, "hash_ids": [1, 2, 4, 5]},
    ]
    [conversation] = found(rows).conversations
    assert [turn.prompt_tokens for turn in conversation.turns] == [20, 30]


def test_other_salts_and_questions_after_one_system_prompt_are_not_turns():
    salted = [{"prompt": SYSTEM * count, "cache_salt": str(count)} for count in (1, 2)]
    assert len(found(salted).conversations) == 2
    questions = [SYSTEM + [number] * 30 for number in (1, 2)] + [[*SYSTEM, 3], [*SYSTEM, 4, 4]]
    assert len(found(questions).conversations) == 4


@pytest.mark.parametrize(
    ("field", "times", "pause_s"),
    [
        ("timestamp", ["2026-02-13T09:00:00Z", "2026-02-13T09:00:04Z"], 4),
        ("timestamp", [1770973200, 1770973204], 4),
        ("timestamp", [1770973200000, 1770973204000], 4),
        ("timestamp_ms", [0, 4000], 4),
        ("timestamp_seconds", [0, 86_400], 300),
        ("timestamp", [0, 4000], None),
    ],
)
def test_a_pause_needs_the_unit_of_the_times(field, times, pause_s):
    result = found([{field: time, "prompt": SYSTEM * n} for n, time in enumerate(times, 1)])
    assert result.logged_pauses == (pause_s is not None)
    assert pause_s in (None, result.conversations[0].turns[0].pause_s)


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"Output Tokens": "12"}, 12),
        ({"usage": {"completion_tokens": 12}}, 12),
        ({"response": {"body": {"usage": {"output_tokens": 12}}}}, 12),
        ({"output_length": -1, "usage": "none"}, None),
        ({"output_tokens": [5, 6]}, None),
    ],
)
def test_an_answers_length_is_read_if_the_record_has_one(fields, tokens):
    assert read(json_lines([{"prompt": "Hi", **fields}])).output_tokens == [tokens]


@pytest.mark.parametrize("scale", [1, 8])
def test_a_conversation_drawn_twice_shares_only_what_the_log_shares(scale):
    prompts = [SYSTEM + [number] * length for number in (1, 2) for length in (64, 128)]
    conversations = found([{"prompt": p, "output_length": 16} for p in prompts]).conversations
    caller, rng = SamplingCaller(conversations[:1], scale), random.Random(0)
    (first, second), (again, _) = (list(caller.conversation(rng)) for _ in range(2))
    assert [len(first.prompt), len(second.prompt)] == [128 // scale, 192 // scale]
    assert common_prefix(first.prompt, again.prompt) == 64 // scale
    assert common_prefix([*first.prompt, *first.answer], second.prompt) == 144 // scale
