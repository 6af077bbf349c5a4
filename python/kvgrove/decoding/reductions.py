"""Reductions over a vocabulary, in the forms that are fast on both the CPU and a GPU."""

import torch

_CHUNK = 128
_SLICE_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 26}


def argmax(scores: torch.Tensor) -> torch.Tensor:
    """Return the first largest of each row. On the CPU, only NumPy's is vectorised."""
    if scores.is_cpu:
        return torch.from_numpy(scores.float().numpy().argmax(-1))
    return scores.argmax(-1)


def topk(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `k` largest of each row, or all if it has fewer, best first, and their columns.

    They lie in the `k` chunks of the row whose maxima are largest, and maxima are cheap.
    """
    rows, columns = scores.shape
    chunks = columns // _CHUNK
    if chunks < 4 * k:
        return tuple(scores.topk(min(k, columns)))  # type: ignore[return-value]
    maxima = scores[:, : chunks * _CHUNK].reshape(rows, chunks, _CHUNK).amax(-1)
    offsets = torch.arange(_CHUNK, device=scores.device)
    likely = (maxima.topk(k).indices[..., None] * _CHUNK + offsets).flatten(1)
    remainder = torch.arange(chunks * _CHUNK, columns, device=scores.device)
    candidates = torch.cat([likely, remainder.expand(rows, -1)], dim=1)
    best, places = scores.gather(1, candidates).topk(k)
    return best, candidates.gather(1, places)


def logsumexp(logits: torch.Tensor) -> torch.Tensor:
    """Return each row's in float32, in slices whose temporaries stay in the processor's cache."""
    rows = max(1, _SLICE_ELEMENTS[logits.device.type] // logits.shape[1])
    return torch.cat([part.float().logsumexp(-1) for part in logits.split(rows)])
