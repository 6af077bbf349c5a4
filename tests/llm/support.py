"""An `LLM` over the model whose answers are known."""

import kvgrove as kg


def new_llm(model, max_tokens=4096, *, tokenizer=None, stores=(), **scheduler):
    return kg.LLM(
        model,
        tokenizer=tokenizer,
        stores=stores,
        cache=kg.CacheConfig(max_tokens=max_tokens),
        scheduler=kg.SchedulerConfig(**scheduler),
    )


def answers(results):
    return [result and result.outputs[0].token_ids for result in results]
