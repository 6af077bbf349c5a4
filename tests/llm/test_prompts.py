"""Lists of prompts: their forms, their order, their errors and their progress."""

import io
import pickle
import random
import re
import sys
import weakref

import numpy as np
import pytest
import torch
import transformers

import kvgrove as kg
from kvgrove.engine import offline_batch
from tests.adapters.support import make_adapter
from tests.decoding.test_text import byte_level
from tests.images.tiny import picture, tiny_image_model, tiny_processor, user
from tests.llm.support import answers, new_llm
from tests.serve.conftest import TEMPLATE
from tests.support import Checksum, greedy, random_tokens
from tests.tiny import stock_greedy, tiny_model

MODEL = Checksum()
PROMPTS = [random_tokens(5 + seed, seed, MODEL.vocab_size) for seed in range(12)]
EXPECTED = [MODEL.expected(prompt, 3) for prompt in PROMPTS]
CHAT = [{"role": "user", "content": "Hello"}]


class TextChecksum(Checksum):
    vocab_size = 275


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level(), chat_template=TEMPLATE
    )


@pytest.fixture
def llm():
    with new_llm(MODEL, max_batch_size=2) as llm:
        yield llm
        assert llm.cache.stats().live_blocks == 0


@pytest.mark.parametrize("form", [list, tuple, iter, np.array, torch.tensor])
def test_any_iterable_is_answered_in_its_order(llm, form):
    prompts = [prompt[:5] for prompt in PROMPTS]
    expected = [MODEL.expected(prompt, 3) for prompt in prompts]
    assert answers(llm.generate(form(prompts), greedy(3))) == expected
    assert llm.generate(form([])) == []


def test_each_prompt_can_have_its_own_decoding_and_salt(llm):
    llm.default_sampling = greedy(5)
    llm.generate(PROMPTS[:1], salt="a")
    decodings = [greedy(1), None, kg.BeamSearch(width=2, max_tokens=2)]
    first, second, beams = llm.generate(PROMPTS[:1] * 3, decodings, salt=iter(["b", "a", None]))
    assert answers([first, second]) == [MODEL.expected(PROMPTS[0], count) for count in (1, 5)]
    assert len(beams.outputs) == 2
    assert [result.cached_tokens for result in (first, second, beams)] == [0, 4, 0]


def test_adapters_and_new_weights_give_their_own_answers(tmp_path):
    stock, other, prompt = tiny_model("llama"), tiny_model("llama", seed=1), PROMPTS[5]
    oracles = make_adapter(stock, tmp_path), stock, other
    expected = [stock_greedy(oracle, prompt, 6) for oracle in oracles]
    assert len(set(map(tuple, expected))) == 3
    with kg.LLM.from_pretrained(stock, cache=kg.CacheConfig(max_tokens=256)) as llm:
        llm.load_adapter("a", tmp_path)
        results = llm.generate([prompt] * 2, greedy(6), adapter=["a", None])
        llm.unload_adapter("a")
        with pytest.raises(kg.UnknownAdapterError):
            llm.generate([prompt], adapter="a")
        with llm.paused(release_memory=True):
            llm.update_weights(other.named_parameters(), model_id="other")
        results += llm.generate([prompt], greedy(6))
    assert answers(results) == expected
    assert results[-1].model_id == "other"


@pytest.mark.parametrize(
    "lone",
    ["Hi", b"Hi", CHAT, CHAT[0], kg.Chat(CHAT), [1, 2], np.arange(2), torch.arange(2), 1, None],
    ids=lambda lone: type(lone).__name__,
)
def test_a_lone_prompt_is_refused(tokenizer, lone):
    with (
        new_llm(TextChecksum(), tokenizer=tokenizer) as llm,
        pytest.raises(kg.ArgumentTypeError, match="put a single one in a list"),
    ):
        llm.generate(lone, greedy(1), return_exceptions=True)


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("count", [2, 4])
def test_options_of_another_length_are_refused(llm, form, count):
    with pytest.raises(kg.InvalidArgumentError, match=r"decoding has \w+ items"):
        llm.generate(PROMPTS[:3], form([greedy(1)] * count))
    assert llm.stats().steps == 0


@pytest.mark.parametrize("form", ["text", "tokens", "chat", "mixed", "salted", "scored"])
def test_shuffled_prompts_compute_each_shared_prefix_once(tokenizer, form):
    """The pool holds three of the ten documents, which all come after one system prompt."""
    rng = random.Random(0)

    def text(length):
        return "".join(rng.choices("0123456789", k=length))

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    system, documents = text(100), [text(100) for _ in range(10)]
    pairs = [(document, document + text(8)) for document in documents for _ in range(6)]
    rng.shuffle(pairs)
    chats = [
        [{"role": "system", "content": system}, {"role": "user", "content": question}]
        for _, question in pairs
    ]
    texts = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
    tokens = list(map(encode, texts))
    mixed = list(map(rng.choice, zip(texts, tokens, chats, map(kg.Chat, chats), strict=True)))
    prompts = {"text": texts, "chat": chats, "mixed": mixed}.get(form, tokens)
    salts = [document if form == "salted" else None for document, _ in pairs]
    prefixes = {
        (salt, *own[: end + 1])
        for salt, own in zip(salts, tokens, strict=True)
        for end in range(len(own))
    }
    with new_llm(model := TextChecksum(), 480, tokenizer=tokenizer) as llm:
        if form == "scored":
            llm.score_batch(prompts, [[[1]]] * len(prompts))
        else:
            results = llm.generate(prompts, greedy(1), salt=salts)
            assert answers(results) == [model.expected(own, 1) for own in tokens]
        computed = llm.stats().computed_tokens
        assert len(prefixes) <= computed < 1.4 * len(prefixes)


def test_chats_about_one_image_are_neighbours():
    chats = [[user(picture(seed), f"w{question}")] for question in range(3) for seed in range(6)]
    with kg.LLM.from_pretrained(
        tiny_image_model("llava"),
        processor=tiny_processor("llava"),
        cache=kg.CacheConfig(max_tokens=128, tokens_per_block=4),
        scheduler=kg.SchedulerConfig(max_batch_size=1),
    ) as llm:
        results = llm.generate(chats, greedy(1))
    best = max(result.cached_tokens for result in results)
    assert sum(result.cached_tokens > best / 2 for result in results) == 12


@pytest.mark.parametrize(("limit", "value"), [("_WINDOW_PROMPTS", 16), ("_WINDOW_TOKENS", 32)])
def test_a_generator_is_held_one_window_at_a_time(monkeypatch, limit, value):
    monkeypatch.setattr(offline_batch, "_CHECKED_AT_ONCE", 8)
    monkeypatch.setattr(offline_batch, limit, value)
    alive, peaks = weakref.WeakValueDictionary(), []

    def prompts():
        for index in range(200):
            alive[index] = prompt = np.array(divmod(index, 50))
            peaks.append(len(alive))
            yield prompt

    with new_llm(MODEL) as llm:
        results = llm.generate(prompts(), greedy(1))
    assert answers(results) == [MODEL.expected(divmod(index, 50), 1) for index in range(200)]
    assert max(peaks) <= 32


def test_a_long_list_does_not_become_as_many_requests():
    counts = []
    model = Checksum(hook=lambda _: counts.append((stats := llm.stats()).waiting + stats.running))
    with new_llm(model, max_batch_size=4) as llm:
        llm.generate(PROMPTS * 10, greedy(2))
    assert max(counts) == 8


@pytest.mark.parametrize(
    ("prompt", "decoding", "kind"),
    [
        ([], None, kg.InvalidArgumentError),
        ([61], None, kg.InvalidArgumentError),
        ("text", None, kg.InvalidArgumentError),
        (None, None, kg.ArgumentTypeError),
        ([1] * 5000, None, kg.RequestTooLargeError),
        ([1], "greedy", kg.ArgumentTypeError),
        ([1], greedy(1, logit_bias={61: 1}), kg.InvalidArgumentError),
    ],
)
def test_a_bad_prompt_is_named_before_any_step(llm, prompt, decoding, kind):
    arguments = [*PROMPTS, prompt], [*[greedy(3)] * 12, decoding]
    with pytest.raises(kind, match=r"^prompt 12: ") as raised:
        llm.generate(*arguments)
    assert (raised.value.prompt_index, llm.stats().steps) == (12, 0)
    *results, error = llm.generate(*arguments, return_exceptions=True)
    assert answers(results) == EXPECTED
    assert (type(error), error.prompt_index) == (kind, 12)


def test_a_failure_under_way_keeps_what_has_finished(llm):
    def fail_late(token_ids, logits):
        return logits / (1 // (len(token_ids) < 10))

    decodings = [greedy(3)] * 12
    decodings[7] = greedy(20, logits_processors=[fail_late])
    with pytest.raises(kg.LogitsProcessorError, match=r"^prompt 7: ") as raised:
        llm.generate(PROMPTS, decodings)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert llm.cache.stats().live_blocks == 0
    kept = answers(llm.partial_results)
    assert all(own in (None, right) for own, right in zip(kept, EXPECTED, strict=True))
    assert kept[7] is None
    assert any(kept)
    llm.generate([])
    assert llm.partial_results is None


def test_an_error_of_the_iterable_keeps_what_has_finished(llm, monkeypatch):
    def prompts():
        yield from PROMPTS[:8]
        raise OSError

    monkeypatch.setattr(offline_batch, "_CHECKED_AT_ONCE", 4)
    monkeypatch.setattr(offline_batch, "_WINDOW_PROMPTS", 4)
    with pytest.raises(OSError, match="8 results"):
        llm.generate(prompts(), greedy(3))
    assert answers(llm.partial_results) == EXPECTED[:8]


def test_a_truncated_answer_keeps_its_tokens_and_its_index():
    with new_llm(MODEL, 32) as llm:
        results = llm.generate(PROMPTS[:2], [greedy(3), greedy(99)], return_exceptions=True)
    error = pickle.loads(pickle.dumps(results))[1]
    assert (type(error), error.prompt_index) == (kg.OutputTruncatedError, 1)
    assert error.result.outputs[0].token_ids[:3] == EXPECTED[1]


def test_scores_are_the_models_own(llm):
    def total(context, tokens):
        return sum(
            float(MODEL.logits(context + tokens[:at]).log_softmax(-1)[token])
            for at, token in enumerate(tokens)
        )

    choices = [[[index], [1, index, 3]] for index in range(len(PROMPTS))]
    found = llm.score_batch(PROMPTS, map(iter, choices))
    found.append(llm.score(PROMPTS[0], choices[0]))
    for context, own, scores in zip(PROMPTS * 2, choices * 2, found, strict=False):
        expected = [total(context, tokens) for tokens in own]
        assert [score.total for score in scores] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(kg.InvalidArgumentError, match=r"^prompt 1: continuation 0"):
        llm.score_batch(PROMPTS[:2], [[[1]], [[]]])


@pytest.mark.parametrize("place", ["log", "terminal", "notebook"])
def test_progress_shows_the_speed_and_the_hit_rate(llm, monkeypatch, capsys, place):
    class ZMQInteractiveShell:
        """rich knows a notebook by this name."""

    stream = io.StringIO()
    stream.isatty = lambda: place == "terminal"
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("os.environ", {"TERM": "xterm", "COLUMNS": "80"})
    if place == "notebook":
        monkeypatch.setattr("builtins.get_ipython", ZMQInteractiveShell, raising=False)
    llm.generate([PROMPTS[5]], greedy(1), progress=False)
    assert not stream.getvalue()
    llm.generate([PROMPTS[5]] * 3, greedy(1))
    shown = stream.getvalue()
    assert re.search(r"3/3 prompts, [1-9][\d,]* tokens/s, 90% hit rate", shown)
    assert ("\x1b" in shown) == (place == "terminal")
    assert ("\r" in shown) == (place != "log")
    assert sys.stderr is stream
    assert not capsys.readouterr().out


def test_a_table_is_refused_and_its_column_is_not(tokenizer):
    table = pytest.importorskip("pandas").DataFrame({"prompt": ["Hi", "Go on"]})
    with new_llm(TextChecksum(), tokenizer=tokenizer) as llm:
        expected = answers(llm.generate(["Hi", "Go on"], greedy(2)))
        for column in table["prompt"], np.array(["Hi", "Go on"]):
            assert answers(llm.generate(column, greedy(2))) == expected
        with pytest.raises(kg.ArgumentTypeError, match="one column"):
            llm.generate(table)
        for choices in table, {"text": [" yes", " no"], "label": ["A", "B"]}:
            with pytest.raises(kg.ArgumentTypeError, match="continuations must be a list"):
                llm.score("Hi", choices)
            with pytest.raises(kg.ArgumentTypeError, match="continuations must be a list"):
                llm.score_batch(["Hi"], [choices])


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_a_generator_may_refill_one_buffer(llm, form):
    prompts = [prompt[:5] for prompt in PROMPTS]

    def refilled(wrap=lambda buffer: buffer):
        buffer = form(prompts[0])
        for prompt in prompts:
            buffer[:] = form(prompt)
            yield wrap(buffer)

    assert answers(llm.generate(refilled(), greedy(3))) == [MODEL.expected(p, 3) for p in prompts]
    scores = llm.score_batch(prompts, refilled(lambda buffer: [buffer]))
    assert [score.token_ids for (score,) in scores] == prompts


def test_a_generator_may_refill_one_chat(tokenizer):
    texts = ["Hi", "Go on", "Why?"]

    def refilled():
        chat = [{"role": "user"}]
        for text in texts:
            chat[0]["content"] = text
            yield chat

    with new_llm(TextChecksum(), tokenizer=tokenizer) as llm:
        expected = llm.generate([[{"role": "user", "content": t}] for t in texts], greedy(3))
        assert answers(llm.generate(refilled(), greedy(3))) == answers(expected)
