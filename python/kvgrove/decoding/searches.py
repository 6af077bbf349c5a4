"""One step of any number of beam searches: the tensor work that finds their candidates.

The rules are the core's. It needs only the few candidates that can matter: the best ones, or with a
trie those that the trie allows. Nothing here is done once for each beam.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove._native import SearchState
from kvgrove.decoding.reductions import logsumexp, topk
from kvgrove.request.beam_search import BeamSearch
from kvgrove.request.result import Output

_Candidates: TypeAlias = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]
"""The beam, the token and the token's log-probability."""


class Search:
    """One request's beam search."""

    def __init__(self, options: BeamSearch, max_tokens: int, eos: tuple[int, ...]) -> None:
        self.options = options
        self.state = SearchState(
            options.width,
            max_tokens,
            options.length_penalty,
            None if options.early_stopping == "never" else bool(options.early_stopping),
            eos,
            None if options.allowed is None else options.allowed._native,
            tuple(options.exclude),
        )

    def outputs(self) -> list[Output]:
        """Return the results, best first."""
        results = self.state.results(self.options.num_return or self.options.width)
        return [
            Output(
                index=index,
                token_ids=tokens,
                logprobs=logprobs,
                score=score,
                entry=entry,
                finish_reason="length" if truncated else "stop",
            )
            for index, (tokens, logprobs, score, truncated, entry) in enumerate(results)
        ]


class Children(NamedTuple):
    """A search's next beams. It has none when it stops."""

    parents: NDArray[np.int64]
    """The beam that each continues."""

    tokens: NDArray[np.int64]


def advance(searches: Sequence[Search], logits: torch.Tensor) -> list[Children]:
    """Advance each search. `logits` has the rows of their beams, end to end."""
    starts = [0, *accumulate(search.state.width() for search in searches)]
    norms = logsumexp(logits)
    constrained, by_shape = [], defaultdict(list)
    for index, search in enumerate(searches):
        if search.options.allowed is None:
            by_shape[search.state.width(), search.state.candidates_needed()].append(index)
        else:
            constrained.append(index)

    found: dict[int, _Candidates] = {}
    for group in [*by_shape.values(), *filter(None, [constrained])]:
        find = _allowed if group is constrained else _best
        members = [(searches[index].state, starts[index]) for index in group]
        found.update(zip(group, find(members, logits, norms), strict=True))
    return [Children(*search.state.advance(*found[at])) for at, search in enumerate(searches)]


def _best(
    members: list[tuple[SearchState, int]], logits: torch.Tensor, norms: torch.Tensor
) -> Iterable[_Candidates]:
    """Find the best candidates of searches that have equally many beams and need equally many."""
    width, count = members[0][0].width(), members[0][0].candidates_needed()
    vocabulary, device = logits.shape[1], logits.device
    starts = torch.tensor([start for _, start in members], device=device)[:, None]
    rows = (starts + torch.arange(width, device=device)).flatten()
    sums = torch.from_numpy(np.concatenate([state.sums() for state, _ in members])).to(device)
    scores = logits[rows].float().sub_(norms[rows, None]).add_(sums[:, None])
    places = topk(scores.view(len(members), -1), count)[1]
    beams, tokens = places // vocabulary, places % vocabulary
    logprobs = logits[starts + beams, tokens].float() - norms[starts + beams]
    return zip(*(it.numpy(force=True) for it in (beams, tokens, logprobs)), strict=True)


def _allowed(
    members: list[tuple[SearchState, int]], logits: torch.Tensor, norms: torch.Tensor
) -> Iterator[_Candidates]:
    """Look up the candidates that the searches' tries allow, in one gather."""
    allowed = [(*pairs, start) for state, start in members if (pairs := state.allowed())]
    places = np.concatenate([(beams + start, tokens) for beams, tokens, start in allowed], axis=1)
    rows, columns = torch.from_numpy(places).to(logits.device)
    logprobs = (logits[rows, columns].float() - norms[rows]).numpy(force=True)
    for beams, tokens, _ in allowed:
        yield beams, tokens, logprobs[: len(beams)]
        logprobs = logprobs[len(beams) :]
