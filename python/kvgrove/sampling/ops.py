"""Operations on rows of logits: penalties, the distribution, the draw and log-probabilities.

A draw uses the Gumbel-max trick: each weight is divided by an exponential variate, and the largest
wins. Rounding in the logits changes the winner only in a near tie, whereas inverting a cumulative
sum lets it shift every border. So a seeded answer survives a change of batch. To need few variates,
a bucket of tokens is drawn first, and then a token of that bucket.

The variates are a hash of the seed, the sample's index and the token's position. There is no
generator whose state a batch mate or a preemption could disturb. Draws are made here on the CPU,
and on a GPU by sample.cu, which must take the same steps.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.errors import GrammarError, LogitsProcessorError
from kvgrove.params import Sampling
from kvgrove.storage.memory import GPU_TYPES

_BUCKET = 256
_FIRST_NUCLEUS_GUESS = 64

_BIASES_OF_BYTES = np.where(
    np.arange(256)[:, None] >> np.arange(8) & 1, np.float32(0), np.float32(-np.inf)
)
"""For each byte of a mask, what is added to its eight logits."""

_LARGEST_LOGIT = 1e30


class Mask(NamedTuple):
    """The tokens that a grammar allows next."""

    bits: NDArray[np.uint8]
    """A bit for each token, lowest first, in whole 32-bit words. Later tokens are not allowed."""

    error: str = ""
    """Why the grammar has failed, if it has. No bit is set then."""


class Draw(NamedTuple):
    """All that decides a draw, but the logits."""

    options: Sampling
    seed: int
    """A signed 64-bit integer."""

    sample: int

    prompt: NDArray[np.int32]
    """The prompt's tokens. Only which ones occur matters."""

    answer: Sequence[int]
    """The sample's tokens so far."""

    stop_token_ids: Sequence[int] = ()
    """All the tokens that would end the sample, which `min_tokens` holds off."""

    mask: Mask | None = None


def is_greedy(options: Sampling) -> bool:
    return options.temperature == 0 or options.top_k == 1


def has_penalties(options: Sampling) -> bool:
    """Return whether the options change any logit."""
    return bool(
        options.logit_bias
        or options.presence_penalty
        or options.frequency_penalty
        or options.repetition_penalty != 1
        or options.suppress_tokens
        or options.min_tokens
    )


def reports_raw_logprobs(draw: Draw) -> bool:
    """Return whether a draw's log-probabilities are the model's own, in either mode."""
    options = draw.options
    is_truncated = options.top_k or options.top_p < 1 or options.min_p
    return options.logprobs_mode == "raw" or not (
        options.temperature != 1 or is_truncated or has_penalties(options) or is_constrained(draw)
    )


def is_constrained(draw: Draw) -> bool:
    """Return whether a grammar or a processor may leave the draw without a token."""
    return draw.mask is not None or bool(draw.options.logits_processors)


def adjusted(
    logits: torch.Tensor, draws: Sequence[Draw]
) -> tuple[torch.Tensor, dict[int, Exception]]:
    """Return the logits to draw from, which are a copy if any changes, and the rows that failed."""
    errors: dict[int, Exception] = {}
    rows = [
        row for row, draw in enumerate(draws) if has_penalties(draw.options) or is_constrained(draw)
    ]
    if rows:
        logits = logits.to(torch.float32, copy=True)
    for row in rows:
        scores, draw = logits[row], draws[row]
        cause = run_processors(scores, draw) if draw.options.logits_processors else None
        _penalize(scores, draw)
        if is_constrained(draw):
            values = scores.numpy()
            if draw.mask is not None:
                biases = _BIASES_OF_BYTES.take(draw.mask.bits, axis=0).ravel()[: len(values)]
                with np.errstate(invalid="ignore"):
                    values[: len(biases)] += biases
                values[len(biases) :] = -np.inf
            if not math.isfinite(values.max()):
                errors[row], values[:] = no_token_error(draw, cause), 0
    return logits, errors


def run_processors(scores: torch.Tensor, draw: Draw) -> BaseException | None:
    """Apply the user's processors to a float32 row in place. If one raises, return its error.

    A row that they fail on, or give a NaN, is left without a finite largest value.
    """
    try:
        result = scores.clone()  # A processor may keep its argument, and `scores` is reused.
        for processor in draw.options.logits_processors:
            result = processor(list(draw.answer), result)
            if not isinstance(result, torch.Tensor):
                raise TypeError(f"it returned a {type(result).__name__}, not a tensor of logits")
            if result.shape != scores.shape or not result.is_floating_point():
                raise ValueError(
                    f"it returned {result.dtype} {list(result.shape)}, not floating-point logits "
                    f"of the shape {list(scores.shape)}"
                )
        scores.copy_(result).clamp_(max=_LARGEST_LOGIT).masked_fill_(scores.isnan(), math.inf)
    except BaseException as error:  # Even SystemExit must fail only its own request.
        scores.fill_(-math.inf)
        return error
    return None


def no_token_error(draw: Draw, cause: BaseException | None) -> Exception:
    """Explain why a draw has no token. `cause` is what `run_processors` returned."""
    place, options = f"after {len(draw.answer)} tokens", draw.options
    if cause is not None:
        error = LogitsProcessorError(f"a logits processor failed: {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        return error
    if draw.mask is None:
        return LogitsProcessorError(f"{place}, the logits processors leave a NaN, or no token")
    if draw.mask.error:
        return GrammarError(f"the grammar failed {place}: {draw.mask.error}")
    limits = {
        "min_tokens": len(draw.answer) < options.min_tokens,
        "suppress_tokens": options.suppress_tokens,
        "logits_processors": options.logits_processors,
    }
    names = " and ".join(name for name, is_set in limits.items() if is_set)
    return GrammarError(
        f"{place}, the grammar allows no token that can be drawn with {names or 'its stop tokens'}"
    )


def _penalize(logits: torch.Tensor, draw: Draw) -> None:
    options, vocabulary = draw.options, logits.shape[0]

    def known(tokens: object) -> torch.Tensor:
        """Keep the tokens that have a logit. A draft model's vocabulary may be smaller."""
        ids = np.asarray(tokens, np.int64)
        return torch.from_numpy(ids[ids < vocabulary])

    if bias := options.logit_bias:
        values = [value for token, value in bias.items() if token < vocabulary]
        logits[known(list(bias))] += torch.tensor(values, device=logits.device)
    if (factor := options.repetition_penalty) != 1:
        seen = known(np.concatenate([draw.prompt, draw.answer]))
        logits[seen] = torch.where((old := logits[seen]) > 0, old / factor, old * factor)
    if options.presence_penalty or options.frequency_penalty:
        tokens, counts = known(draw.answer).unique(return_counts=True)
        logits[tokens] -= options.presence_penalty + options.frequency_penalty * counts
    if options.suppress_tokens:
        logits[known(options.suppress_tokens)] = -torch.inf
    if len(draw.answer) < options.min_tokens:
        logits[known(draw.stop_token_ids)] = -torch.inf


def distribution(logits: torch.Tensor, options: Sequence[Sampling]) -> torch.Tensor:
    """Return each token's weight after temperature and truncation. The likeliest weighs 1."""
    settings = [(row.temperature, row.min_p) for row in options]
    temperature, min_p = torch.tensor(settings, device=logits.device).split(1, dim=1)
    weights = logits.float() - logits.amax(-1, keepdim=True)
    weights.div_(temperature.clamp_(1e-30, 1e30)).exp_()
    cut = [index for index, row in enumerate(options) if row.top_k or row.top_p < 1]
    if len(cut) == len(options):
        _apply_top_k_top_p(weights, options)
    elif cut:
        weights[cut] = _apply_top_k_top_p(weights[cut], [options[index] for index in cut])
    if any(row.min_p for row in options):
        weights.masked_fill_(weights < min_p, 0)
    return weights


def _apply_top_k_top_p(weights: torch.Tensor, options: Sequence[Sampling]) -> torch.Tensor:
    """Zero, in place, the weights that `top_k` and then `top_p` drop.

    As in transformers, `top_k` keeps all that tie with its last token, and `top_p` keeps only as
    many of them as it needs. Sorting a whole row is slow and seldom needed, so this ranks only as
    many tokens as it must.
    """
    vocabulary, device = weights.shape[1], weights.device
    limits = [row.top_k if row.top_k and row.top_k < vocabulary else 0 for row in options]
    best = topk(weights, max(limit + 1 if limit else _FIRST_NUCLEUS_GUESS for limit in limits))[0]
    if any(limits):
        top_k = torch.tensor(limits, device=device)[:, None]
        floor = best.gather(1, (top_k - 1).clamp(min=0)) * (top_k > 0)
        weights.masked_fill_(weights < floor, 0)
    if all(row.top_p == 1 for row in options):
        return weights
    top_p = torch.tensor([row.top_p for row in options], dtype=torch.float64, device=device)[
        :, None
    ]
    needed = top_p * weights.sum(-1, keepdim=True, dtype=torch.float64) * (top_p < 1)
    while True:
        last = (best.cumsum(-1, dtype=torch.float64) < needed).sum(-1, keepdim=True)
        if (count := best.shape[1]) == vocabulary or bool((last + 1 < count).all()):
            break
        best = topk(weights, count * 16)[0]
    floor = best.gather(1, last.clamp(max=count - 1)) * (top_p < 1)
    weights.masked_fill_(weights < floor, 0)
    splits_tie = (best.gather(1, (last + 1).clamp(max=count - 1)) == floor) & (floor > 0)
    if len(rows := splits_tie[:, 0].nonzero()[:, 0]):
        # Of the tied tokens, those with the lowest ids stay.
        part, places = weights[rows], (last + 1 - (best > floor).sum(-1, keepdim=True))[rows]
        tied = part == floor[rows]
        weights[rows] = part.masked_fill_(tied & (tied.cumsum(-1, dtype=torch.int32) > places), 0)
    return weights


def draw(weights: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """Return a token for each row, with a probability in proportion to its weight."""
    rows, vocabulary = weights.shape
    if vocabulary % _BUCKET:
        weights = torch.nn.functional.pad(weights, (0, -vocabulary % _BUCKET))
    buckets = weights.view(rows, -1, _BUCKET)
    variates = _exponentials(draws, _BUCKET + buckets.shape[1])
    bucket = argmax(buckets.sum(-1) / variates[:, _BUCKET:])
    inside = buckets[torch.arange(rows, device=weights.device), bucket]
    return bucket * _BUCKET + argmax(inside / variates[:, :_BUCKET])


def _exponentials(draws: Sequence[Draw], count: int) -> torch.Tensor:
    """Return `[draws, count]` positive, finite variates."""
    counters = np.array([(row.seed, row.sample, len(row.answer)) for row in draws], np.int64)
    seed, sample, position = counters.view(np.uint64).T
    key = _mix(_mix(_mix(seed) + sample) + position)
    bits = _mix(key[:, None] + np.arange(count, dtype=np.uint64)) >> 12
    return torch.from_numpy((bits.view(np.int64) + 0.5) * 2.0**-52).log_().neg_()


def _mix(state: NDArray[Any]) -> NDArray[Any]:
    """Return the output of SplitMix64 at each counter, in uint64."""
    state = (state + 1) * 0x9E3779B97F4A7C15
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return np.asarray(state ^ state >> 31)


def score(
    logits: torch.Tensor, tokens: torch.Tensor, alternatives: int
) -> tuple[list[float], list[dict[int, float]]]:
    """Return the log-probabilities of `[rows, n]` tokens, and each row's best tokens, best first.

    A row's values depend on nothing but that row, so a drawn token and a given one get the same
    bits. Which of several tied tokens are listed depends on `alternatives`.
    """
    norms = logsumexp(logits)[:, None]
    chosen: list[float] = (logits.gather(1, tokens).float() - norms).flatten().tolist()
    if not alternatives:
        return chosen, [{} for _ in chosen]
    best, ids = topk(logits, alternatives)
    rows = zip(ids.tolist(), (best.float() - norms).tolist(), strict=True)
    tops = [dict(zip(*row, strict=True)) for row in rows]
    if bool(best[:, -1].isinf().any()):
        tops = [{token: value for token, value in top.items() if value > -math.inf} for top in tops]
    return chosen, tops


_CHUNK = 128
_CPU_SLICE_ELEMENTS = 1 << 18

_GPU_SLICE_ELEMENTS = 1 << 26
"""A GPU is spared launches at the cost of temporaries, but none has more elements than this."""


def select(logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Select rows on the CPU, without a copy if they are consecutive."""
    start, end = (rows[0], rows[0] + len(rows)) if rows else (0, 0)
    return logits[start:end] if rows == list(range(start, end)) else logits[rows]


def argmax(scores: torch.Tensor) -> torch.Tensor:
    """Return the first largest of each row on the CPU, where only NumPy's is vectorised."""
    return torch.from_numpy(np.concatenate([part.numpy().argmax(-1) for part in _slices(scores)]))


def topk(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `k` largest of each row, or all if it has fewer, best first, and their columns."""
    return joint_topk(scores[:, None], scores.new_zeros(len(scores), 1, 1), k)


def joint_topk(
    scores: torch.Tensor, offsets: torch.Tensor, k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `topk((scores + offsets).flatten(1), k)`, without forming that sum.

    `scores` is `[groups, rows, columns]`, and `offsets` is `[groups, rows, 1]`. A group's `k`
    largest lie in the `k` chunks whose maxima are largest, or after a row's last whole chunk, and
    maxima are cheap.
    """
    groups, rows, columns = scores.shape
    chunks, device = columns // _CHUNK, scores.device
    is_small = device.type in GPU_TYPES and scores.numel() <= _GPU_SLICE_ELEMENTS
    if is_small or rows * chunks < 4 * k:
        best, places = (scores + offsets).flatten(1).topk(min(k, rows * columns))
        return best, places
    maxima = scores[..., : chunks * _CHUNK].unflatten(2, (chunks, _CHUNK)).amax(-1)
    likely = (maxima + offsets).flatten(1).topk(k).indices[..., None]
    row_starts = torch.arange(rows, device=device)[:, None] * columns
    chunk_starts = likely // chunks * columns + likely % chunks * _CHUNK
    inside = (chunk_starts + torch.arange(_CHUNK, device=device)).flatten(1)
    after = (row_starts + torch.arange(chunks * _CHUNK, columns, device=device)).flatten()
    places = torch.cat([inside, after.expand(groups, -1)], dim=1)
    sums = scores.flatten(1).gather(1, places) + offsets.flatten(1).gather(1, places // columns)
    best, ranks = sums.topk(k)
    return best, places.gather(1, ranks)


def logsumexp(logits: torch.Tensor) -> torch.Tensor:
    """Return what `log_softmax` subtracts from each row, in float32.

    `torch.logsumexp` rounds differently, by some 2e-5 for a large vocabulary, and over a beam's
    tokens that adds up to a visible gap from transformers' score. It may also share one row's sum
    among threads, whereas `log_softmax` on the CPU sums each row in one thread, in one order.
    """
    return torch.cat([part.amax(-1) - part.log_softmax(-1).amax(-1) for part in _slices(logits)])


def _slices(logits: torch.Tensor) -> Iterator[torch.Tensor]:
    """Give the rows in float32, so few at a time that temporaries stay in the processor's cache."""
    elements = _GPU_SLICE_ELEMENTS if logits.device.type in GPU_TYPES else _CPU_SLICE_ELEMENTS
    return (part.float() for part in logits.split(max(1, elements // logits.shape[1])))
