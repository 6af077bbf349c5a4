"""Beam search for a loop of your own."""

import threading

import numpy as np
import torch

from kvgrove import checks
from kvgrove.cache.sequence import Sequence
from kvgrove.cache.step import Step
from kvgrove.decoding import searches
from kvgrove.decoding.searches import Search
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError, SequenceClosedError
from kvgrove.request.beam_search import BeamSearch
from kvgrove.request.result import Output


class BeamDecoder:
    """Chooses the next beams of any number of sequences.

    It knows no model, so only a search's own `eos_token_ids` count. A sequence that is closed
    before its search ends is forgotten.
    """

    def __init__(self) -> None:
        self._searches: dict[Sequence, Search] = {}
        self._next_lens: dict[Sequence, int] = {}
        """The length that each sequence has once the last `advance` is committed."""

        self._finished: list[tuple[Sequence, list[Output]]] = []
        self._lock = threading.Lock()

    def add(self, seq: Sequence, search: BeamSearch) -> None:
        """Search for continuations of the tokens that `seq` knows, computed or not."""
        checks.instance("search", search, BeamSearch)
        if checks.instance("seq", seq, Sequence).width != 1:
            raise InvalidArgumentError(f"a search starts at width 1, not {seq.width}")
        eos = () if search.ignore_eos else checks.integers("eos", search.eos_token_ids or ())
        if search.max_tokens is None and search.allowed is None and not eos:
            raise InvalidArgumentError(
                "the search would never end: give it max_tokens, eos_token_ids or allowed"
            )
        with self._lock:
            if seq in self._searches:
                raise InvalidArgumentError("the sequence has a search already")
            self._searches[seq] = Search(search, search.max_tokens or checks.MAX_TOKEN, eos)

    def advance(self, step: Step, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `(tokens, parents)` for `step.commit`, which must follow.

        `logits` has a row for each of `step.logit_rows`. Every sequence that reaches its last known
        token in the step must have been added. One whose search ends gets no token.
        """
        ending = checks.instance("step", step, Step)._ending()
        with self._lock, torch.no_grad():
            active = [self._search_of(sequence, rows) for sequence, rows in ending]
            logits = _last_logits(step, logits, active)
            children = searches.advance(active, logits) if active else []
            tokens, parents, first_row = [np.empty(0, np.int64)], [np.empty(0, np.int64)], 0
            for (sequence, rows), search, it in zip(ending, active, children, strict=True):
                tokens.append(it.tokens)
                parents.append(it.parents + first_row)
                first_row += rows
                self._next_lens[sequence] = len(sequence) + 1
                if not len(it.tokens):
                    self._forget(sequence)
                    self._finished.append((sequence, search.outputs()))
            if len(self._searches) > 2 * len(step._sequences):
                self._forget_closed()
        return torch.from_numpy(np.concatenate(tokens)), torch.from_numpy(np.concatenate(parents))

    def finished(self) -> list[tuple[Sequence, list[Output]]]:
        """Return the sequences whose searches have ended since the last call, for you to close.

        Each comes with its results, best first.
        """
        with self._lock:
            finished, self._finished = self._finished, []
        return finished

    def _search_of(self, sequence: Sequence, rows: int) -> Search:
        if (search := self._searches.get(sequence)) is None:
            raise InvalidArgumentError("a sequence of the step has no search: call `add` first")
        length = len(sequence)
        if rows != search.state.width() or self._next_lens.get(sequence, length) != length:
            raise InvalidArgumentError(
                "a sequence is out of step with its search: commit what `advance` returns, once"
            )
        return search

    def _forget(self, sequence: Sequence) -> None:
        del self._searches[sequence]
        self._next_lens.pop(sequence, None)

    def _forget_closed(self) -> None:
        for sequence in list(self._searches):
            try:
                len(sequence)
            except SequenceClosedError:
                self._forget(sequence)


def _last_logits(step: Step, logits: torch.Tensor, active: list[Search]) -> torch.Tensor:
    """Check the logits, and return the rows that end a beam."""
    if not checks.instance("logits", logits, torch.Tensor).is_floating_point():
        raise ArgumentTypeError(f"logits must be floating point, not {logits.dtype}")
    rows = len(step.logit_rows)
    if logits.ndim != 2 or len(logits) != rows or not logits.shape[1] or logits.is_meta:
        shape = tuple(logits.shape)
        raise InvalidArgumentError(f"logits must be [{rows} logit rows, vocabulary], not {shape}")
    for search in active:
        if (trie := search.options.allowed) and trie.max_token_id >= logits.shape[1]:
            raise InvalidArgumentError(
                f"the trie has the token id {trie.max_token_id}, but the vocabulary has "
                f"{logits.shape[1]} tokens"
            )
    logits = step._last_logits(logits.detach())
    if not bool(logits.amax(-1).isfinite().all()):
        raise InvalidArgumentError("a row of the logits holds NaN, or has no finite largest value")
    return logits
