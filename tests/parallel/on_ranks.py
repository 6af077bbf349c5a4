"""Engines with ranks, against stock transformers and one rank. They run under torchrun."""

import asyncio
import copy

import peft
import pytest
import torch

import kvgrove as kg
from tests.parallel import support
from tests.parallel.support import SIZE, Ranks, new_llm, tokens_of
from tests.support import greedy, random_tokens
from tests.tiny import stock_greedy, tiny_model

PROMPTS = [random_tokens(length, seed=length) for length in (70, 5, 37)]
LAST = SIZE - 1


def stock(model, prompts=PROMPTS, count=6):
    return [[stock_greedy(model, prompt, count)] for prompt in prompts]


def assert_stock_logprobs(llm, model, prompt, **options):
    [result] = llm.generate([prompt], greedy(1, prompt_logprobs=0), progress=False, **options)
    with torch.inference_mode():
        logprobs = model(input_ids=torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    expected = logprobs[range(len(prompt) - 1), prompt[1:]]
    found = torch.tensor(result.prompt_logprobs[1:])
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


def with_biases(model):
    """Biases start as zeros, which would hide one that each rank adds."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(0, 0.2, generator=generator)
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "tie_word_embeddings": True, "vocab_size": 259}),
        ("mixtral", {"num_local_experts": 6}),
        ("gemma3_text", {}),
        ("deepseek_v3", {}),
        ("qwen3_next", {}),
    ],
)
def test_answers_equal_stock_and_stores_serve_any_number_of_ranks(family, settings, tmp_path):
    model, folder = with_biases(tiny_model(family, **settings)), tmp_path / "model"
    model.save_pretrained(folder)
    others = [random_tokens(70, seed=1)]

    def stored(size):
        return new_llm(folder, size, stores=[kg.DiskStore(tmp_path / "store")])

    with stored(SIZE) as llm:
        assert tokens_of(llm, PROMPTS, greedy(6)) == stock(model)
        assert_stock_logprobs(llm, model, PROMPTS[2])
    for size, prompts in (1, PROMPTS[:1]), (SIZE, others):
        with stored(size) as llm:
            assert tokens_of(llm, prompts, greedy(6)) == stock(model, prompts)
            assert llm.cache.stats().tiers["disk"].hit_tokens == 64
            tokens_of(llm, others, greedy(1))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_each_rank_holds_its_share(family):
    model, ranks = tiny_model(family, num_key_value_heads=4), Ranks()
    whole, before = sum(weight.nbytes for weight in model.parameters()), support.weight_bytes()
    with new_llm(model, connector=ranks) as llm:
        first, *others = ranks.run(support.weight_bytes)
        assert all(1 <= own * SIZE / whole < 1.05 for own in (first - before, *others))
        stats = llm.cache.stats()
        token_bytes = 2 * 2 * 4 * 16 * 4  # K and V, layers, heads, their size, and float32.
        assert ranks.run(support.kv_bytes) == [(2048 + 16) * token_bytes // SIZE] * SIZE
        assert stats.total_blocks == 128


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next"])
@pytest.mark.parametrize("feature", ["overlap", "ngram", "draft"])
def test_decodings_equal_one_rank_under_memory_pressure(family, feature):
    model = tiny_model(family)
    repeats = [1, 2, 3, 9, 1, 2, 4, 8] * 4 + [1, 2]
    prompts = [*PROMPTS, repeats, [*PROMPTS[0][:41], 7, 7]]
    decodings = [
        kg.BeamSearch(width=3, max_tokens=5),
        kg.Sampling(n=2, seed=1, max_tokens=8),
        greedy(12),
        greedy(24, logit_bias=dict.fromkeys([1, 2, 3, 4], 6.0)),
        greedy(5),
    ]
    options = {
        "overlap": {"scheduler": kg.SchedulerConfig(overlap=True, max_step_tokens=32)},
        "ngram": {"speculative": kg.NGramDraft()},
        "draft": {"speculative": kg.ModelDraft(model)},
    }[feature]
    with new_llm(model, 1) as llm:
        expected = tokens_of(llm, prompts, decodings)
    with new_llm(model, cache={"max_tokens": 160, "host_bytes": "4MiB"}, **options) as llm:
        for _ in range(2):
            assert tokens_of(llm, prompts, decodings) == expected
            with llm.paused(release_memory=True):
                pass
        stats = llm.cache.stats()
        assert stats.tiers["host"].hit_tokens > 0 == stats.live_blocks
        assert (llm.stats().accepted_tokens > 0) == (feature != "overlap")


def test_new_weights_reach_every_rank_and_name_the_same_blocks(tmp_path):
    old, new = tiny_model("mixtral"), tiny_model("mixtral", seed=1)
    with new_llm(old, stores=[kg.DiskStore(tmp_path)]) as llm:
        with pytest.raises(kg.InvalidArgumentError, match="has shape"):
            llm.update_weights(new.state_dict() | {"lm_head.weight": torch.zeros(256 // SIZE, 64)})
        assert tokens_of(llm, PROMPTS, greedy(6)) == stock(old)
        llm.update_weights(new)
        assert tokens_of(llm, PROMPTS, greedy(6)) == stock(new)
    with new_llm(new, 1, stores=[kg.DiskStore(tmp_path)]) as llm:
        assert llm.generate(PROMPTS[:1], greedy(1), progress=False)[0].cached_tokens == 64


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        (
            "llama",
            [
                {"target_modules": "all-linear"},
                {"target_modules": ["k_proj", "o_proj", "embed_tokens"], "use_dora": True},
                {"target_modules": ["lm_head"], "modules_to_save": ["down_proj"]},
                {"target_modules": ["v_proj"], "trainable_token_indices": PROMPTS[1][:2]},
            ],
        ),
        (
            "deepseek_v3",
            [{"target_modules": ["kv_b_proj"], "target_parameters": ["experts.down_proj"]}],
        ),
    ],
)
def test_adapters_equal_peft_in_one_batch(family, kinds, tmp_path):
    model, expected = with_biases(tiny_model(family, attention_bias=True)), {}
    with new_llm(model) as llm:
        for name, kind in zip("abcd", kinds, strict=False):
            torch.manual_seed(0)
            tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=4, **kind)).eval()
            for weight in filter(lambda own: own.requires_grad, tuned.parameters()):
                weight.data += 0.1 * torch.randn_like(weight)
            tuned.save_pretrained(tmp_path / name)
            llm.load_adapter(name, tmp_path / name)
            assert_stock_logprobs(llm, tuned, PROMPTS[1], adapter=name)
            expected[name] = [stock_greedy(tuned.base_model.model, PROMPTS[2], 6)]
        expected[None] = stock(model)[2]
        found = tokens_of(llm, [PROMPTS[2]] * len(expected), greedy(6), adapter=list(expected))
        assert found == list(expected.values())
        llm.load_adapter("live", tuned)
        assert tokens_of(llm, PROMPTS[2:], greedy(6), adapter="live") == [expected[name]]
        llm.unload_adapter("a")
        assert tokens_of(llm, PROMPTS, greedy(6)) == stock(model)


@pytest.mark.parametrize("rank", [0, LAST])
def test_a_request_that_fails_on_one_rank_fails_alone(rank):
    model, ranks = tiny_model("llama"), Ranks()

    def broken(tokens, logits):
        raise KeyError(len(tokens))

    prompts, decodings = [*PROMPTS, [5]], [greedy(6)] * 3 + [greedy(6, logits_processors=[broken])]
    with new_llm(model, connector=ranks) as llm:
        ranks.run(support.fail_on_length, rank, 70)
        try:
            long, *fine, processed = llm.generate(
                prompts, decodings, progress=False, return_exceptions=True
            )
        finally:
            ranks.run(support.undo)
        assert isinstance(long, kg.ModelError)
        assert f"no room on rank {rank}" in str(long.__cause__)
        assert isinstance(processed, kg.LogitsProcessorError)
        assert [[result.outputs[0].token_ids] for result in fine] == stock(model)[1:]
        assert tokens_of(llm, PROMPTS, greedy(6)) == stock(model)
        assert llm.cache.stats().live_blocks == 0


class Keeper(Ranks):
    """Keeps the first 32 tokens of one prompt, with all heads, and offers them to any engine."""

    supports_overlap = False

    def __init__(self, kept, is_async):
        self.kept, self.is_async, self.loading = kept, is_async, None

    def get_num_new_matched_tokens(self, request, num_computed):
        return (32, self.is_async) if self.kept else (0, False)

    def bind_connector_meta(self, meta):
        self.new = [*meta.new_requests, *meta.loading_requests]

    def start_load_kv(self, stream):
        for request in filter(lambda own: own.num_load_tokens, self.new):
            self.pools.write(1, request.new_block_ids[:1], *self.kept["kv"])

    def get_finished(self, saving_ids, loading_ids):
        return [], loading_ids

    def wait_for_state(self, request_id, position, stream):
        return self.kept["state"]

    def save_kv_layer(self, layer, stream):
        for request in () if self.kept else self.new:
            self.kept["kv"] = self.pools.read(layer, request.new_block_ids[:1])

    def save_state(self, request_id, position, state, stream):
        self.kept.setdefault("state", copy.deepcopy(state))


@pytest.mark.parametrize(("sizes", "is_async"), [((SIZE, SIZE), True), ((1, SIZE), False)])
def test_a_connector_moves_all_heads_and_states(sizes, is_async):
    model, kept, blocks = tiny_model("qwen3_next"), {}, {"tokens_per_block": 32}
    with new_llm(model, sizes[0], blocks, connector=Keeper(kept, is_async)) as llm:
        tokens_of(llm, [PROMPTS[2][:32]], greedy(1))
    assert kept["kv"][0].shape == (1, 32, 2, 16)
    with new_llm(model, sizes[1], blocks, connector=Keeper(kept, is_async)) as llm:
        assert tokens_of(llm, PROMPTS[2:], greedy(6)) == stock(model)[2:]
        assert llm.cache.stats().tiers["connector"].hit_tokens == 32


def test_what_needs_all_heads_in_one_process_is_refused():
    class Viewer(kg.KVConnector):
        def register_kv_caches(self, kv_caches):
            self.tensors = kv_caches

    model = tiny_model("llama")
    with pytest.raises(kg.InvalidArgumentError, match="needs a register_ranks"):
        new_llm(model, connector=Viewer())
    with new_llm(model) as llm:
        with pytest.raises(kg.InvalidArgumentError, match="all the KV heads"):
            llm.cache.kv(0)
        with pytest.raises(kg.InvalidArgumentError, match="only its engine"):
            llm.cache.prepare([])


def test_a_plan_that_gives_other_logits_is_refused():
    model = tiny_model("llama")
    model.tp_plan["model.layers.*.mlp.gate_proj"] = "colwise_gather_output"
    with pytest.raises(kg.UnsupportedModelError, match="a trial pass failed"):
        new_llm(model)
    # Its norm of the queries spans all heads, so that every shape still fits.
    model = tiny_model("olmo2")
    for layer in model.model.layers:
        for name in "q_norm", "k_norm":
            getattr(layer.self_attn, name).weight = torch.nn.Parameter(torch.ones(1))
    for name in "qkv":
        model.tp_plan[f"model.layers.*.self_attn.{name}_proj"] = "colwise"
    model.tp_plan["model.layers.*.self_attn.o_proj"] = "rowwise"
    with pytest.raises(kg.UnsupportedModelError, match="differ from its own"):
        new_llm(model)


async def test_cancelled_requests_leave_the_ranks_in_step():
    model = tiny_model("llama")
    options = {"cache": kg.CacheConfig(max_tokens=2048), "tensor_parallel_size": SIZE}
    scheduler = kg.SchedulerConfig(overlap=True)
    async with kg.Engine.from_pretrained(model, scheduler=scheduler, **options) as engine:
        kept = asyncio.create_task(engine.generate(PROMPTS[0], greedy(6)))
        async with engine.stream(PROMPTS[2], greedy(500)) as stream:
            await anext(aiter(stream))
        assert [(await kept).outputs[0].token_ids] == stock(model)[0]
    assert engine.cache.stats().live_blocks == 0
