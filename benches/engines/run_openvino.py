"""OpenVINO GenAI.

The option `pipeline` is `paged` for continuous batching, `cached` for the same with the prefix
cache on, or `stateful` for the plain one. The prefix cache is read when a request is added, so
`cached` lets the first prompt finish before it adds the others. `compute` and `kv` are precisions,
`group` is the size of a group of dynamically quantized activations, and `chunk` a step's tokens.
"""

import itertools
import time
from functools import partial

import numpy as np
import openvino as ov
import openvino_genai as genai

from benches.engines.jobs import Job, Timing, serve, settings

_ids = itertools.count()


def decoding(job: Job) -> genai.GenerationConfig:
    return genai.GenerationConfig(
        max_new_tokens=job.new_tokens, num_beams=job.width, ignore_eos=True
    )


def run_paged(pipeline: genai.ContinuousBatchingPipeline, staggers: bool, job: Job) -> Timing:
    start_s, handles = time.perf_counter(), []
    for prompt in job.prompts:
        handles.append(
            pipeline.add_request(next(_ids), ov.Tensor(np.array([prompt])), decoding(job))
        )
        while staggers and not handles[0].can_read():
            pipeline.step()
    while not all(handle.can_read() for handle in handles):
        pipeline.step()
    first_s = time.perf_counter() - start_s
    while pipeline.has_non_finished_requests():
        pipeline.step()
    tokens = [handle.read_all()[0].generated_ids for handle in handles]
    return Timing(first_s, time.perf_counter() - start_s, tokens)


def run_stateful(pipeline: genai.LLMPipeline, job: Job) -> Timing:
    start_s = time.perf_counter()
    result = pipeline.generate(ov.Tensor(np.array(job.prompts)), decoding(job))
    total_s = time.perf_counter() - start_s
    return Timing(result.perf_metrics.get_ttft().mean / 1e3, total_s, result.tokens)


def main() -> None:
    given = settings()
    options, dtype = given.options, {"bfloat16": "bf16", "float32": "f32"}[given.dtype]
    folder = f"{given.folder}/openvino-{'int8' if given.is_int8 else 'bfloat16'}"
    properties = {
        "INFERENCE_NUM_THREADS": given.threads,
        "INFERENCE_PRECISION_HINT": options.get("compute", dtype),
        "KV_CACHE_PRECISION": options.get("kv", dtype),
    }
    if "group" in options:
        properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = options["group"]
    if options["pipeline"] == "stateful":
        pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **properties)
        serve(partial(run_stateful, pipeline))
        return
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 1, int(options.get("chunk", 2048))
    scheduler.enable_prefix_caching = options["pipeline"] == "cached"
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    serve(partial(run_paged, pipeline, scheduler.enable_prefix_caching))


if __name__ == "__main__":
    main()
