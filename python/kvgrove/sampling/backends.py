"""Chooses tokens and finds their log-probabilities: by torch on the CPU, by one kernel on a GPU.

In torch a draw takes a hundred operations, and the nucleus and the penalties make the host wait.
The kernel takes the same steps with the same variates, and is checked against torch when it loads.
"""

import math
from array import array
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.batch import TokenLogprobs
from kvgrove.checks import MAX_TOKEN
from kvgrove.errors import DeviceError
from kvgrove.params import Sampling
from kvgrove.sampling import ops
from kvgrove.sampling.ops import Draw, Mask, has_penalties
from kvgrove.storage.memory import GPU_TYPES, Arrays, Download, Tensors, upload

if TYPE_CHECKING:
    from kvgrove.kernels.cuda.driver import Gpu, Library

Chosen: TypeAlias = tuple[list[int], dict[int, TokenLogprobs]]
"""A token for each draw, and by their places the log-probabilities of the draws that ask."""

Scores: TypeAlias = tuple[list[float], list[dict[int, float]]]
"""Each token's log-probability, and the likeliest tokens at its position."""

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_LOGPROBS_MODES = {"raw": 1, "sampled": 2}

_SLICE_ELEMENTS = 1 << 19
"""The CPU draws from so many logits at a time, so that the temporaries stay in its cache."""


class ScoredTokens(NamedTuple):
    """Given tokens, to be scored by consecutive rows of the logits."""

    first_row: int

    tokens: NDArray[np.int32]
    """`[rows, n]`: the tokens that each row scores. With `alternatives`, `n` is 1."""

    alternatives: int


class _Part(NamedTuple):
    """The consecutive rows of one launch."""

    start: int
    num_rows: int
    num_ranked: int
    num_scored: int


class CpuSamplingPlan:
    """Makes a draw only when it is read, so the rejected part of a draft costs nothing.

    `rows` has each draw's row of the logits. A caller uploads `inputs`, passes them to `launch`,
    downloads what that returns, and passes it to `read` and `read_scores`. Once a draw has been
    read, `errors` has its index if it has failed. Its token then means nothing.
    """

    def __init__(
        self, rows: Sequence[int], draws: Sequence[Draw], prompts: Sequence[ScoredTokens]
    ) -> None:
        self._rows, self._draws, self._prompts = rows, draws, prompts
        self.inputs: Arrays = {}
        self.errors: dict[int, Exception] = {}

    def launch(
        self, logits: torch.Tensor, inputs: Tensors, previous_tokens: torch.Tensor | None
    ) -> Tensors:
        self._logits = logits
        return {}

    def read(self, results: Arrays, indices: Sequence[int]) -> Chosen:
        """Return the outcome of the draws with these indices."""
        tokens: list[int] = []
        logprobs: dict[int, TokenLogprobs] = {}
        size = max(1, _SLICE_ELEMENTS // self._logits.shape[1])
        for start in range(0, len(indices), size):
            part = indices[start : start + size]
            logits = ops.select(self._logits, [self._rows[index] for index in part]).float()
            draws = [self._draws[index] for index in part]
            scores, errors = ops.adjusted(logits, draws)
            self.errors |= {part[row]: error for row, error in errors.items()}
            chosen, asked = _choose_in_torch(logits, scores, draws)
            tokens += chosen
            logprobs |= {start + row: entry for row, entry in asked.items()}
        return tokens, logprobs

    def read_scores(self, results: Arrays) -> list[Scores]:
        """Return the scores of each prompt."""
        return [
            ops.score(
                self._logits[row:][: len(tokens)], torch.from_numpy(tokens.astype(int)), count
            )
            for row, tokens, count in self._prompts
        ]


class GpuSamplingPlan:
    """Makes all draws in one launch, and never waits. It is used as `CpuSamplingPlan` is.

    A token `~i` in a draw's answer stands for `previous_tokens[i]`, which the host has yet to see.
    A draw takes up to two scratch rows, each of 4 bytes for each token of the vocabulary. If all
    take more than `max_scratch_rows`, several launches use that many in turn.
    """

    def __init__(
        self,
        rows: Sequence[int],
        draws: Sequence[Draw],
        prompts: Sequence[ScoredTokens],
        kernel: "tuple[Gpu, Library]",
        max_scratch_rows: int = MAX_TOKEN,
    ) -> None:
        self._gpu, self._library = kernel
        self._draws = draws
        self._causes: dict[int, BaseException | None] = {}
        """For each draw with logits processors, what they raised."""

        self.errors: dict[int, Exception] = {}
        self._lengths = [prompt.tokens.size for prompt in prompts]
        token_lists = array("i")
        drawn = np.array(list(map(partial(_row_of, token_lists), rows, draws)), _row_dtype())
        table = self._table = np.concatenate([drawn, *map(_rows_of_prompt, prompts)])
        self._alternatives = np.repeat(
            [draw.options.logprobs or 0 for draw in draws]
            + [each.alternatives for each in prompts],
            [1] * len(draws) + self._lengths,
        )
        is_ranked, is_counted = self._alternatives > 0, table["prompt"] < table["banned"]
        is_scored = is_ranked | (table["temperature"] > 0) | (table["biases"] < table["end"])
        is_scored |= table["is_processed"] > 0
        self._ranked_places = is_ranked.cumsum() - 1
        needed, limit = int(is_scored.sum() + is_counted.sum()), max(2, max_scratch_rows)
        self._scratch_rows, size = (needed, len(table)) if needed <= limit else (limit, limit // 2)
        self._parts = []
        for start in range(0, len(table), size):
            span = slice(start, start + size)
            # The rows whose likeliest tokens are wanted come first, so that one `topk` ranks them.
            ranked = np.flatnonzero(is_ranked[span])
            scored = np.append(ranked, np.flatnonzero(is_scored[span] & ~is_ranked[span]))
            rows_of_part, counted = table[span], np.flatnonzero(is_counted[span])
            for field, owners in ("scores_row", scored), ("counts_row", counted):
                rows_of_part[field] = -1
                rows_of_part[field][owners] = np.arange(len(owners))
            self._parts.append(_Part(start, len(rows_of_part), len(ranked), len(scored)))
        self.inputs: Arrays = {
            "rows": table.view(np.uint8),
            "token_lists": np.array(token_lists, np.int32),
        }

    def launch(
        self, logits: torch.Tensor, inputs: Tensors, previous_tokens: torch.Tensor | None
    ) -> Tensors:
        """Queue the kernel. torch gives what is freed here only to later work on this stream."""
        from kvgrove.kernels.cuda.programs import SAMPLE_ROWS, SampleArguments

        if logits.dtype not in _DTYPES:
            logits = logits.float()
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        rows, vocabulary = len(self._table), logits.shape[1]
        scratch = logits.new_empty((self._scratch_rows, vocabulary), dtype=torch.float32)
        tokens = logits.new_empty(rows, dtype=torch.int64)
        logprobs = logits.new_empty(rows, dtype=torch.float32)
        tops, alternatives = [], min(int(self._alternatives.max()), vocabulary)
        for start, num_rows, num_ranked, num_scored in self._parts:
            is_processed = self._table["is_processed"][start : start + num_rows]
            for index in (start + np.flatnonzero(is_processed)).tolist():
                row = self._table[index]
                scores = scratch[int(row["scores_row"])].copy_(logits[int(row["logits_row"])])
                self._causes[index] = ops.run_processors(scores, self._draws[index])
            arguments = SampleArguments(
                rows=inputs["rows"].data_ptr() + start * self._table.itemsize,
                token_lists=inputs["token_lists"].data_ptr(),
                previous_tokens=None if previous_tokens is None else previous_tokens.data_ptr(),
                logits=logits.data_ptr(),
                logits_stride=logits.stride(0),
                scores=scratch.data_ptr(),
                counts=scratch.data_ptr() + num_scored * vocabulary * scratch.itemsize,
                tokens=tokens.data_ptr() + start * tokens.itemsize,
                logprobs=logprobs.data_ptr() + start * logprobs.itemsize,
                dtype=_DTYPES[logits.dtype],
                vocabulary=vocabulary,
                num_ranked=num_ranked,
            )
            self._gpu.launch(self._library, {SAMPLE_ROWS: num_rows}, arguments)
            if num_ranked:
                tops.append(scratch[:num_ranked].topk(alternatives))
        if not tops:
            return {"tokens": tokens, "logprobs": logprobs}
        best, ids = tops[0] if len(tops) == 1 else map(torch.cat, zip(*tops, strict=True))
        return {"tokens": tokens, "logprobs": logprobs, "top_logprobs": best, "top_tokens": ids}

    def read(self, results: Arrays, indices: Sequence[int]) -> Chosen:
        chosen = np.array(indices, np.intp)
        for index in chosen[np.isnan(results["logprobs"][chosen])].tolist():
            if ops.is_constrained(draw := self._draws[index]):
                self.errors[index] = ops.no_token_error(draw, self._causes.get(index))
        asked = np.flatnonzero(self._table["logprobs"][chosen])
        logprobs = zip(*self._scores(results, chosen[asked]), strict=True)
        return results["tokens"][chosen].tolist(), dict(zip(asked.tolist(), logprobs, strict=True))

    def read_scores(self, results: Arrays) -> list[Scores]:
        ends = len(self._table) - sum(self._lengths) + np.cumsum(self._lengths, dtype=np.intp)
        spans = zip(ends, self._lengths, strict=True)
        return [self._scores(results, np.arange(end - length, end)) for end, length in spans]

    def _scores(self, results: Arrays, indices: NDArray[np.intp]) -> Scores:
        tops = []
        places, counts = self._ranked_places[indices], self._alternatives[indices]
        for place, count in zip(places.tolist(), counts.tolist(), strict=True):
            names = ("top_tokens", "top_logprobs") if count else ()
            pairs = zip(*(results[name][place, :count].tolist() for name in names), strict=True)
            tops.append({token: logprob for token, logprob in pairs if logprob > -math.inf})
        return results["logprobs"][indices].tolist(), tops


def plan_sampling(
    device: torch.device,
    rows: Sequence[int],
    draws: Sequence[Draw],
    prompts: Sequence[ScoredTokens] = (),
    max_scratch_rows: int = MAX_TOKEN,
) -> CpuSamplingPlan | GpuSamplingPlan:
    if device.type in GPU_TYPES and (draws or prompts):
        return GpuSamplingPlan(rows, draws, prompts, load_kernel(device), max_scratch_rows)
    return CpuSamplingPlan(rows, draws, prompts)


def choose(logits: torch.Tensor, draws: Sequence[Draw], more: Tensors) -> tuple[Chosen, Arrays]:
    """Make a draw from each row. Wait once, for the outcome and for the content of `more`."""
    return _launch_and_read(
        plan_sampling(logits.device, range(len(draws)), draws), logits, None, more
    )


def load_kernel(device: torch.device) -> "tuple[Gpu, Library]":
    """Return the sampling kernel. The first call loads and checks it, and so waits for the GPU."""
    from kvgrove.kernels.cuda.backend import load_sampler  # It needs the `cuda` extra.

    return load_sampler(device, _self_check)


def _launch_and_read(
    plan: CpuSamplingPlan | GpuSamplingPlan,
    logits: torch.Tensor,
    previous_tokens: torch.Tensor | None,
    more: Tensors,
) -> tuple[Chosen, Arrays]:
    tensors = plan.launch(logits, upload(plan.inputs, logits.device), previous_tokens)
    results = Download({**tensors, **more}, logits.device).wait()
    return plan.read(results, range(len(logits))) if len(logits) else ([], {}), results


def _choose_in_torch(logits: torch.Tensor, scores: torch.Tensor, draws: Sequence[Draw]) -> Chosen:
    """Draw from `scores`. The raw log-probabilities are those of `logits`."""
    drawn = [row for row, draw in enumerate(draws) if not ops.is_greedy(draw.options)]
    is_mixed = len(drawn) < len(draws)
    tokens = ops.argmax(scores) if is_mixed else torch.empty(len(draws), dtype=torch.int64)
    weights: dict[int, torch.Tensor] = {}
    if drawn:
        matrix = ops.distribution(ops.select(scores, drawn), [draws[row].options for row in drawn])
        tokens[drawn] = ops.draw(matrix, [draws[row] for row in drawn])
        weights = dict(zip(drawn, matrix, strict=True))

    chosen: list[int] = tokens.tolist()
    logprobs: dict[int, TokenLogprobs] = {}
    # Rows go by their number of alternatives. Ranked together, ties would depend on the others'.
    groups: dict[int, dict[int, torch.Tensor]] = {}
    for row, draw in enumerate(draws):
        if (count := draw.options.logprobs) is None:
            continue
        if ops.reports_raw_logprobs(draw):
            groups.setdefault(count, {})[row] = logits[row]
        elif row not in weights:
            logprobs[row] = 0.0, {chosen[row]: 0.0} if count else {}
        elif count:
            groups.setdefault(count, {})[row] = weights[row].log()
        else:  # torch takes a slow path for the logarithm of each dropped token's zero.
            own = weights[row].numpy()  # NumPy sums in one order, whatever the number of threads.
            logprobs[row] = float(np.log(own[chosen[row]] / own.sum())), {}
    for count, bases in groups.items():
        found = ops.score(torch.stack([*bases.values()]), tokens[list(bases), None], count)
        logprobs |= zip(bases, zip(*found, strict=True), strict=True)
    return chosen, dict(sorted(logprobs.items()))


@cache
def _row_dtype() -> np.dtype[Any]:
    from kvgrove.kernels.cuda.programs import SampleRow  # An engine on the CPU loads no CUDA code.

    return np.dtype(SampleRow)


def _row_of(token_lists: "array[int]", logits_row: int, draw: Draw) -> tuple[Any, ...]:
    """Return the fields of a draw's `SampleRow`, and add its lists to `token_lists`."""
    options = draw.options
    biases = prompt = answer = banned = len(token_lists)
    if has_penalties(options):
        if bias := options.logit_bias:
            bits = np.array(list(bias.values()), np.float32).view(np.int32)
            token_lists.frombytes(np.array([list(bias), bits], np.int32).T.tobytes())
        prompt = len(token_lists)
        if options.repetition_penalty != 1:
            token_lists.frombytes(draw.prompt.tobytes())
        answer = len(token_lists)
        if options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty:
            token_lists.extend(draw.answer)
        banned = len(token_lists)
        token_lists.extend(options.suppress_tokens)
        if len(draw.answer) < options.min_tokens:
            token_lists.extend(draw.stop_token_ids)
    mask = len(token_lists)
    mode = "raw" if ops.reports_raw_logprobs(draw) else "sampled"
    if draw.mask is not None:
        token_lists.frombytes(draw.mask.bits.data)
    return (
        *(draw.seed, options.top_p, logits_row, -1, -1, -1),
        0 if options.logprobs is None else _LOGPROBS_MODES[mode],
        *(draw.sample, len(draw.answer), min(options.top_k or 0, MAX_TOKEN)),
        0 if ops.is_greedy(options) else min(max(options.temperature, 1e-30), 1e30),
        options.min_p,
        *(options.repetition_penalty, options.presence_penalty, options.frequency_penalty),
        bool(options.logits_processors),
        *(biases, prompt, answer, banned, mask, len(token_lists)),
    )


def _rows_of_prompt(prompt: ScoredTokens) -> NDArray[np.void]:
    rows = np.zeros(prompt.tokens.size, _row_dtype())
    rows["logits_row"] = prompt.first_row + np.arange(len(rows)) // prompt.tokens.shape[1]
    rows["given_token"], rows["logprobs"] = prompt.tokens.ravel(), _LOGPROBS_MODES["raw"]
    return rows


def _self_check(gpu: "Gpu", library: "Library") -> None:
    """Compare the kernel with torch on the CPU, on rows that take each of its paths."""
    settings: list[Mapping[str, Any]] = [
        {"logprobs_mode": "raw"},
        {"temperature": 0, "logprobs_mode": "raw", "logit_bias": {7: 9.0}, "min_tokens": 9},
        {"temperature": 2, "top_k": 300, "top_p": 0.8, "min_p": 0.01},
        {"temperature": 3, "top_p": 0.9, "logit_bias": {3: 8.0, 4: 7.0}, "repetition_penalty": 1.2},
        {"logit_bias": {4: 9.0, 5: 9.0}, "presence_penalty": 0.5, "frequency_penalty": 0.25},
        {"logits_processors": [lambda _, logits: -logits]},
    ]
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(len(settings), 8300, generator=generator, device="cpu").bfloat16()
    prompt, draws = np.array([3, 4], np.int32), []
    for sample, own in enumerate(settings):
        options = Sampling(**{"logprobs": 3, "logprobs_mode": "sampled", **own})
        draws.append(Draw(options, -5, sample, prompt, [4, 5, 4], [7]))
    draws[-1] = draws[-1]._replace(mask=Mask(np.arange(200, dtype=np.uint8)))
    tokens, logprobs = _choose_in_torch(logits, ops.adjusted(logits, draws)[0], draws)

    draws = [draw._replace(answer=[4, 5, ~1]) for draw in draws]
    plan = GpuSamplingPlan(range(len(draws)), draws, (), (gpu, library))
    previous_tokens = torch.tensor([0, 4], device=gpu.device)
    (found_tokens, found), _ = _launch_and_read(plan, logits.to(gpu.device), previous_tokens, {})
    numbers = [
        [number for logprob, top in each.values() for number in (logprob, *top.values())]
        for each in (found, logprobs)
    ]
    is_alike = found_tokens == tokens and len(numbers[0]) == len(numbers[1])
    if not (is_alike and np.allclose(numbers[0], numbers[1], rtol=0, atol=1e-3)):
        raise DeviceError(
            f"the CUDA kernels failed their self-check on {gpu.device}: a draw is wrong"
        )
