"""llama.cpp through its C API, batched as `llama-batched-bench` does it, with no server between.

Its options are `flash` (0 or 1), `unified` (one KV buffer for all sequences), `ubatch` and `kv`.
A prefix that all prompts have is computed once, and given to the other sequences.
"""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np

from benches.engines.jobs import Job, Settings, Timing, serve, settings

BATCH_TOKENS = 2048
Entry = tuple[int, int, int, bool]
"""A token, its position, its sequence, and whether its logits are wanted."""


def check_build() -> None:
    """A build that leaves out the processor's instructions is many times slower."""
    built = llama.llama_print_system_info().decode()
    present = Path("/proc/cpuinfo").read_text().split()
    names = {
        "avx2": "AVX2",
        "avx512f": "AVX512",
        "avx512_vnni": "AVX512_VNNI",
        "avx512_bf16": "AVX512_BF16",
    }
    for flag, name in names.items():
        if flag in present and f" {name} = 1" not in built:
            raise RuntimeError(f"this processor has {name}, but llama.cpp was built with {built}")


class Runner:
    def __init__(self, given: Settings) -> None:
        path = Path(given.folder, "int8.gguf" if given.is_int8 else "bfloat16.gguf")
        params = llama.llama_model_default_params()
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE  # A mapped file gets no huge pages.
        self._model = llama.llama_model_load_from_file(bytes(path), params)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        self._given, self._context, self._shape = given, None, None

    def run(self, job: Job) -> Timing:
        count, length = len(job.prompts), len(job.prompts[0])
        shared = int(np.equal(job.prompts, job.prompts[0]).all(0).argmin())
        self._fit(count, shared, length - shared + job.new_tokens)
        llama.llama_memory_clear(memory := llama.llama_get_memory(self._context), False)

        start_s = time.perf_counter()
        if shared:
            self._compute([(job.prompts[0][at], at, 0, False) for at in range(shared)])
            for sequence in range(1, count):
                llama.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
        entries = [
            (prompt[at], at, sequence, at == length - 1)
            for sequence, prompt in enumerate(job.prompts)
            for at in range(shared, length)
        ]
        steps = [self._compute(entries)]
        first_s = time.perf_counter() - start_s
        for at in range(length, length + job.new_tokens - 1):
            entries = [(token, at, sequence, True) for sequence, token in enumerate(steps[-1])]
            steps.append(self._compute(entries))
        return Timing(first_s, time.perf_counter() - start_s, np.transpose(steps).tolist())

    def _fit(self, count: int, shared: int, own: int) -> None:
        """Have a context of just the size that the job needs."""
        if self._shape == (count, shared, own):
            return
        if self._context:
            llama.llama_free(self._context)
        options, params = self._given.options, llama.llama_context_default_params()
        params.kv_unified = options.get("unified") == "1"
        params.n_ctx = shared + count * own if params.kv_unified else count * (shared + own)
        params.n_ctx += -params.n_ctx % (256 * count)
        params.n_seq_max, params.n_batch = count, BATCH_TOKENS
        params.n_ubatch = int(options.get("ubatch", params.n_ubatch))
        params.n_threads = params.n_threads_batch = self._given.threads
        params.flash_attn_type = int(options.get("flash", params.flash_attn_type))
        params.type_k = params.type_v = gguf.GGMLQuantizationType[options.get("kv", "f16").upper()]
        self._context = llama.llama_init_from_model(self._model, params)
        self._shape = count, shared, own
        if not self._context:
            raise RuntimeError(f"llama.cpp refuses {self._given.way!r}")

    def _compute(self, entries: Sequence[Entry]) -> list[int]:
        """The greedy token after each entry whose logits are wanted."""
        batch, tokens = self._batch, []
        for start in range(0, len(entries), BATCH_TOKENS):
            chunk = entries[start : start + BATCH_TOKENS]
            batch.n_tokens = len(chunk)
            token_ids, positions, counts = batch.token, batch.pos, batch.n_seq_id
            sequences, wanted = batch.seq_id, batch.logits
            for row, entry in enumerate(chunk):
                token_ids[row], positions[row], sequences[row][0], wanted[row] = entry
                counts[row] = 1
            if status := llama.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            if rows := sum(is_wanted for *_, is_wanted in chunk):
                logits = llama.llama_get_logits(self._context)
                tokens += np.ctypeslib.as_array(logits, (rows, self._vocab_size)).argmax(1).tolist()
        return tokens


def main() -> None:
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama.llama_backend_init()
    check_build()
    serve(Runner(settings()).run)


if __name__ == "__main__":
    main()
