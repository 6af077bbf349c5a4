"""Which tokens are scored for a text, with tokenizers like GPT-2's and Llama 2's."""

import pytest
import tokenizers
import transformers

import kvgrove as kg
from tests.scoring.support import assert_scores
from tests.serve.conftest import TEMPLATE
from tests.support import Checksum

WORDS = "Question: which capital? Answer: Paris or Rome 4\n\n"


def trained(pre_tokenizer, decoder, template="$A", **special):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoder
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([WORDS], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **special
    )


def like_gpt2(**special):
    pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return trained(pre_tokenizer, tokenizers.decoders.ByteLevel(), **special)


def like_llama(template="<s> $A"):
    steps = tokenizers.pre_tokenizers
    lines = steps.Split("\n", "isolated")
    pre_tokenizer = steps.Sequence([steps.Metaspace(prepend_scheme="first"), lines])
    return trained(pre_tokenizer, tokenizers.decoders.Metaspace(), template, bos_token="<s>")


async def assert_scored(tokenizer, context, texts, context_ids, expected):
    (model := Checksum()).vocab_size = len(tokenizer)
    model.table = model.table.repeat(1, 2)[:, : len(tokenizer)]
    async with kg.Engine(model, tokenizer=tokenizer, cache=kg.CacheConfig(max_tokens=1024)) as own:
        assert_scores(await own.score(context, texts), model, context_ids, expected)


@pytest.mark.parametrize("make", [like_gpt2, like_llama])
@pytest.mark.parametrize("start", ["", WORDS * 20], ids=["short", "long"])
@pytest.mark.parametrize(
    ("context", "texts", "kept"),
    [
        ("Answer:", [" Paris", " Rome or Paris"], "Answer:"),
        ("Answer: ", ["Paris", "4"], "Answer:"),
        ("Answer:\n", ["Paris", "Rome"], "Answer:\n"),
    ],
)
async def test_the_tokens_are_those_of_the_joined_text(make, start, context, texts, kept):
    tokenizer = make()
    context_ids = tokenizer.encode(start + kept)
    joined = [tokenizer.encode(start + context + text) for text in texts]
    assert all(ids[: len(context_ids)] == context_ids for ids in joined)
    expected = [ids[len(context_ids) :] for ids in joined]
    await assert_scored(tokenizer, start + context, texts, context_ids, expected)


async def test_line_breaks_that_one_continuation_splits_go_to_all():
    tokenizer, texts = like_gpt2(), ["Paris", " Rome"]
    assert len(tokenizer.encode("\n\n")) == 1 < len(tokenizer.encode("\n\n4")) - 1
    expected = [tokenizer.encode("\n\n" + text) for text in texts]
    await assert_scored(tokenizer, "Answer:\n\n", texts, tokenizer.encode("Answer:"), expected)


@pytest.mark.parametrize("make", [like_gpt2, like_llama])
async def test_a_token_across_the_border_is_refused_unless_the_context_is_tokens(make):
    tokenizer = make()
    with pytest.raises(kg.InvalidArgumentError, match=r"a token spans .* continuation 1, 'is'"):
        await assert_scored(tokenizer, "or Par", [" Rome", "is"], None, None)
    context_ids = tokenizer.encode("or Par")
    expected = [tokenizer.encode("\nis")[len(tokenizer.encode("\n")) :]]
    assert tokenizer.decode(context_ids + expected[0], skip_special_tokens=True) == "or Paris"
    await assert_scored(tokenizer, context_ids, ["is"], context_ids, expected)


async def test_a_chat_is_followed_by_the_start_of_an_answer():
    tokenizer, chat = like_gpt2(), [{"role": "user", "content": "which capital?"}]
    context_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = [tokenizer.encode("Paris"), tokenizer.encode("\n\nRome")]
    for context in chat, kg.Chat(chat):
        await assert_scored(tokenizer, context, ["Paris", "\n\nRome"], context_ids, expected)


async def test_a_context_gets_no_eos_from_its_tokenizer():
    plain, tokenizer = like_llama(), like_llama("<s> $A </s>")
    context_ids, expected = plain.encode("Answer:"), [plain.encode("Answer: Rome")[-1:]]
    await assert_scored(tokenizer, "Answer:", [" Rome"], context_ids, expected)
    await assert_scored(tokenizer, "Answer:", expected, context_ids, expected)


async def test_an_empty_context_is_bos_or_else_eos():
    for tokenizer, start in (like_llama(), 0), (like_gpt2(eos_token="</s>"), 1):
        expected = [tokenizer.encode("Paris or Rome", add_special_tokens=False)]
        await assert_scored(tokenizer, "", ["Paris or Rome"], [start], expected)
    with pytest.raises(kg.InvalidArgumentError, match="no BOS or EOS"):
        await assert_scored(like_gpt2(), "", ["Paris"], None, None)


async def test_an_empty_continuation_is_refused_even_after_a_space():
    with pytest.raises(kg.InvalidArgumentError, match="continuation 1 has no tokens"):
        await assert_scored(like_gpt2(), "Answer: ", ["Paris", ""], None, None)
