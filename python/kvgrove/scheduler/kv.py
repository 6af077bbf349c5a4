"""The scheduler's view of the KV cache: how many blocks requests need, and their sequences."""

from bisect import bisect_right
from collections import Counter
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from kvgrove import checks
from kvgrove.cache.inputs import context
from kvgrove.cache.manager import KVCacheManager
from kvgrove.cache.retention import DEFAULT_PRIORITY, with_output
from kvgrove.errors import CacheFullError, RequestTooLargeError
from kvgrove.outputs import Output
from kvgrove.params import BeamSearch
from kvgrove.request import Request, SequenceState
from kvgrove.scheduler.image_chunks import has_pending_image
from kvgrove.sizing import Costs


class PrefixHit(NamedTuple):
    """What a waiting request would find in memory."""

    tokens: int
    host_tokens: int

    live_blocks: int
    """The blocks of the hit that running requests hold, which take no further room."""

    evicted_tokens: int
    """The tokens after the hit that the cache has had."""

    is_continuation: bool


class KVManager:
    """Counts the blocks of requests, over all groups of layers and at each window's peak."""

    def __init__(self, cache: KVCacheManager) -> None:
        pool = cache.pool
        self._cache = cache
        self._core = cache.core
        self._num_groups = len(pool.groups)
        self.total_blocks = cache.stats().total_blocks
        self.tokens_per_block = pool.tokens_per_block
        self.reuses = cache.config.reuse
        self.has_state = pool.slot_bytes > 0
        self.has_stores = bool(self._core.tiers.clients)
        self.has_tiers = self.has_stores or pool.capacity.host_blocks > 0
        self.device_tokens = self.total_blocks // self._num_groups * self.tokens_per_block
        costs = Costs(
            groups=pool.groups,
            tokens_per_block=pool.tokens_per_block,
            block_bytes=pool.block_bytes,
            state_bytes=pool.slot_bytes,
        )
        self._blocks_in = costs.blocks_in
        self._group_limits = Counter(costs.block_limits)
        """How many groups hold at most so many blocks of a row. `None` stands for any number."""

        self._has_bidirectional_images = False
        """Whether any request has had `_image_blocks`. Until then no step looks for them."""

    def max_request_tokens(self) -> int | None:
        """Return the most tokens of a prompt and its answer, or `None` if there is no limit."""
        lengths = range(1, checks.MAX_TOKEN)
        blocks_for_prompt = partial(self._blocks, new_tokens=1, rows=1)
        longest_prompt = bisect_right(lengths, self.total_blocks, key=blocks_for_prompt)
        return None if longest_prompt == len(lengths) else longest_prompt + 1

    def require_fit(self, request: Request) -> None:
        """Raise unless a new request could take its first step at its full width, were it alone."""
        self._has_bidirectional_images |= bool(self._image_blocks(request))
        needed = self.least_blocks(request)
        if request.continuations:
            detail = f" with a continuation of {request.max_new_tokens}"
        else:
            needed = max(needed, self._blocks_to_widen(request))
            detail = f" at width {request.width}" if request.width > 1 else ""
        if needed > self.total_blocks:
            states = self._cache.stats().states
            beside = f", beside state_slots={states.total_slots}" if states else ""
            raise RequestTooLargeError(
                f"a prompt of {request.prompt_len} tokens{detail} needs {needed} blocks, but the "
                f"whole cache has {self.total_blocks} blocks ({self.device_tokens} tokens){beside}"
            )

    def describe_outside_blocks(self, running: list[Request]) -> str:
        """Explain to a caller why a request that fits the pool finds no room."""
        held = "too many" if running else self._cache.stats().live_blocks
        return (
            f"sequences that were opened outside the engine hold {held} of the cache's "
            f"{self.total_blocks} blocks"
        )

    def limit_output(self, request: Request, blocks: int, reason: str) -> bool:
        """Limit a request's new tokens to so many blocks, and return whether that lowers them."""
        limit = self._output_limit(request, blocks)
        if is_lower := limit < request.max_new_tokens:
            request.max_new_tokens, request.truncation = limit, reason
        return is_lower

    def _output_limit(self, request: Request, blocks: int) -> int:
        """Return the new tokens that so many blocks hold: of all beams, or of one sample."""
        rows = request.width if request.is_beam_search else 1
        needed = partial(self._blocks, request.prompt_len, rows=rows)
        blocks -= self._image_blocks(request)
        if needed(request.max_new_tokens) <= blocks:
            return request.max_new_tokens
        return max(1, bisect_right(range(1, request.max_new_tokens), blocks, key=needed))

    def blocks_for(self, request: Request, new_tokens: int) -> int:
        """Return the blocks for so many new tokens in each output, or the whole pool if less."""
        return min(self._blocks_of_outputs(request, new_tokens), self.total_blocks)

    def blocks_to_finish(self, request: Request) -> int:
        return self.blocks_for(request, request.max_new_tokens)

    def least_blocks(self, request: Request) -> int:
        """Return the fewest blocks with which a waiting request can make progress.

        Samples can take turns, but beams cannot, and a part of a trie's entry is no answer.
        """
        if request.continuations:
            blocks = self._blocks(request.prompt_len, request.max_new_tokens, 1)
        elif not isinstance(request.decoding, BeamSearch):
            blocks = self._blocks(request.prompt_len, request.num_output_tokens + 1, 1)
        elif request.decoding.allowed:
            blocks = self._blocks(request.prompt_len, request.max_new_tokens, request.width)
        else:
            blocks = self._blocks_to_widen(request)
        return blocks + self._image_blocks(request)

    def blocks_to_copy(self, match: PrefixHit) -> int:
        """Return the blocks that a hit holds beside their copies, if it ends inside a block."""
        return self._num_groups if match.tokens % self.tokens_per_block else 0

    def window_blocks_of_hit(self, request: Request) -> int:
        """Return the most blocks that the windows of a starting request can hold."""
        blocks = self._blocks_in(request.sequences[0].sequence.num_computed)
        limits = self._group_limits.items()
        return sum(min(blocks, limit) * groups for limit, groups in limits if limit)

    def blocks_to_swap_in(self, request: Request) -> int:
        return self.headroom([]) - self.headroom(request.sequences)

    def promised_blocks(self, request: Request) -> int:
        """Return the blocks that a started request has yet to take if it runs to its limit.

        The need is not cut to the pool's size here, because samples that agree share their blocks.
        """
        needed = self._blocks_of_outputs(request, request.max_new_tokens)
        return max(0, needed - self._held_blocks(request))

    def headroom(self, sequences: list[SequenceState]) -> int:
        """Return the blocks to spare once the sequences have computed all their pending tokens."""
        blocks = self._core.chunked_headroom([seq.sequence for seq in sequences])
        for seq in sequences if self._has_bidirectional_images else ():
            if seq.num_pending > 1 and has_pending_image(seq):
                blocks -= self._image_blocks(seq.request)
        return blocks

    def may_fit_without(self, requests: list[Request], blocks: int) -> bool:
        """Return False only if freeing the requests could not leave so many blocks free."""
        lacking = blocks - self.headroom([])
        for seq in (seq for request in requests for seq in request.sequences):
            if lacking <= 0:
                break
            # A step in flight and a borrowed block each add at most one block to a row.
            row_blocks = self._blocks_in(len(seq.sequence)) + 2
            lacking -= row_blocks * self._num_groups * seq.request.width
        return lacking <= 0

    def fit(self, sequences: list[SequenceState], counts: list[int]) -> list[int]:
        """Cut a step's chunks to the room that windows need meanwhile, and at state snapshots."""
        if not (self.has_state or any(self._group_limits)):
            return counts
        external = [seq.num_external for seq in sequences]
        totals = [sum(both) for both in zip(counts, external, strict=True)]
        fitted = self._core.fit([seq.sequence for seq in sequences], totals, external)
        if fitted is not None:
            return [total - loaded for total, loaded in zip(fitted, external, strict=True)]
        if not any(external):
            return [1] * len(counts)
        for seq in sequences:
            seq.set_external(0)
        return self.fit(sequences, counts)

    def match(self, request: Request) -> PrefixHit:
        """Look a waiting request up, and note in it what the cache has known of its prompt."""
        tokens = request.prefill_tokens()
        scope = context(request.salt, request.adapter, request.media)
        hit = PrefixHit(*self._core.native.prefix_hit(tokens, scope, _hit_limit(request)))
        request.is_continuation |= hit.is_continuation
        request.precomputed_tokens = hit.tokens + hit.evicted_tokens
        return hit

    def unshared_size(self, request: Request, hit: PrefixHit) -> tuple[int, int]:
        """Return the tokens and blocks of a prompt, without those that running requests hold."""
        live_tokens = hit.live_blocks // max(1, self._group_limits[None]) * self.tokens_per_block
        blocks = self.blocks_for(request, 1) - hit.live_blocks
        return request.prompt_len - live_tokens, max(1, blocks)

    def running_blocks(self, running: list[Request]) -> tuple[int, int]:
        """Return the blocks that are held, and those that the pending tokens have yet to take."""
        available = self.headroom([])
        sequences = [seq for request in running for seq in request.sequences]
        return self.total_blocks - available, available - self.headroom(sequences)

    def last_release(self) -> int:
        return self._core.native.releases()

    def has_unused(self, request: Request, blocks: int, since: int) -> bool:
        """Return whether a request's blocks and states fit in room unused since a release."""
        claims = request.retention.ranges if request.retention else ()
        priority = max([DEFAULT_PRIORITY, *(span.priority for span in claims)])
        return self._core.native.has_unused(blocks, 2 * self.has_state, since, priority)

    def end_conversation(self, conversation_id: int) -> None:
        self._core.native.end_conversation(conversation_id)

    def open(self, request: Request) -> None:
        """Open a request's first sequence. A beam search that was preempted begins again."""
        outputs = request.unfinished_outputs()
        sequence = self._core.open(
            request.prefill_tokens(),
            salt=request.salt,
            adapter=request.adapter,
            media=request.media,
            retention=request.retention and with_output(request.retention, request.prompt_len),
            max_reuse=_hit_limit(request),
            partial_reuse=request.partial_reuse,
            counted=not request.num_starts,
            conversation=request.conversation_id,
        )
        if request.rewrite_point is not None:
            sequence.handle.set_rewrite_point(request.rewrite_point)
        request.hit_limit = None
        request.num_starts += 1
        request.identity = self._cache.identity
        output = outputs[0] if outputs else None
        forks = [] if request.continuations else outputs[1:]
        seq = SequenceState(request=request, sequence=sequence, output=output, forks=forks)
        request.sequences = [seq]
        self.note_hit(seq)
        seq.recount()

    def note_hit(self, seq: SequenceState) -> None:
        """Record a sequence's hit so far, unless its request has started before."""
        if seq.request.num_starts == 1:
            seq.request.cached_tokens = seq.sequence.cached_tokens

    def fork(self, seq: SequenceState, answers: list[list[int]]) -> list[SequenceState]:
        """Give each of a sequence's forks the computed prompt, followed by its own answer."""
        request, children = seq.request, []
        for output, answer in zip(seq.forks, answers, strict=True):
            sequence = seq.sequence.fork()
            sequence.rewind(len(sequence) - request.prompt_len)
            sequence.append(answer)
            children.append(SequenceState(request=request, sequence=sequence, output=output))
            children[-1].recount()  # Behind a window, it must compute a part of the prompt again.
        seq.forks = []
        request.sequences += children
        return children

    def fork_continuations(self, seq: SequenceState, outputs: list[Output]) -> None:
        """Follow a computed prompt with the first few outputs' continuations. `seq` has the first.

        No logits of a continuation's last token are wanted, so that one is left out.
        """
        request = seq.request
        outputs = outputs[: self._num_that_fit(request, outputs[: request.width])]
        seq.sequence.rewind(len(seq.sequence) - request.prompt_len)
        request.sequences += [
            SequenceState(request=request, sequence=seq.sequence.fork(), output=output)
            for output in outputs[1:]
        ]
        for own, output in zip(request.sequences, outputs, strict=True):
            own.sequence.append(request.continuations[output.index].tokens[:-1])
            own.has_continuation = True
            own.recount()

    def swap_out(self, request: Request) -> bool:
        """Move a running request's blocks to the host, and return whether all found room."""
        if request.sequences[0].num_external or not self._cache.config.host_bytes:
            return False
        try:
            for seq in request.sequences:
                seq.sequence.suspend()
        except CacheFullError:
            return False
        return True

    def shorten_hit(self, request: Request) -> bool:
        """If a request has yet to copy a partly matched block, have its next hit end before that.

        The block takes room beside its copy when another sequence holds it too.
        """
        sequence = request.sequences[0].sequence
        hit = sequence.num_computed
        if hit != sequence.cached_tokens or not hit % self.tokens_per_block:
            return False
        request.hit_limit = hit - hit % self.tokens_per_block
        if request.num_starts == 1:
            request.cached_tokens = min(request.cached_tokens, request.hit_limit)
        return True

    def close(self, request: Request) -> None:
        for seq in request.sequences:
            seq.close()
        request.sequences = []

    def _num_that_fit(self, request: Request, outputs: list[Output]) -> int:
        """Return how many of the outputs' continuations the whole cache could hold together."""
        lengths = [len(request.continuations[output.index].tokens) for output in outputs]
        blocks = partial(self._blocks, request.prompt_len)
        further = (blocks(length, 2) - blocks(length, 1) for length in lengths[1:])
        totals = list(accumulate(further, initial=blocks(lengths[0], 1)))
        count = bisect_right(totals, self.total_blocks)
        return min(count, self._cache.pool.capacity.state_slots) if self.has_state else count

    def _held_blocks(self, request: Request) -> int:
        """Return the part of a started request's need that it holds already."""
        computed = request.sequences[0].sequence.num_computed
        shared = min(computed, request.prompt_len) // self.tokens_per_block
        # A window's prompt blocks do not count: others may hold them, and then no room comes back.
        held = shared * self._group_limits[None]
        for seq in request.sequences:
            computed = seq.sequence.num_computed
            # Until its first step, a sequence only borrows its partial block.
            has_stepped = computed > seq.sequence.cached_tokens
            end = self._blocks_in(computed) if has_stepped else computed // self.tokens_per_block
            for limit, groups in self._group_limits.items():
                # Between steps, a window may hold two blocks fewer than at its peak.
                own = end - shared if limit is None else min(end - shared, max(0, limit - 2))
                held += own * groups * seq.num_allocated_rows
        return held

    def _blocks_to_widen(self, request: Request) -> int:
        """Return the blocks for the prompt, and if the request widens, for the step after it."""
        new_tokens = min(request.max_new_tokens, request.width, 2)
        return self._blocks(request.prompt_len, new_tokens, request.width)

    def _blocks_of_outputs(self, request: Request, new_tokens: int) -> int:
        rows = min(len(request.unfinished_outputs()), request.width) or request.width
        image_blocks = self._image_blocks(request)
        forks_at_prompt = request.is_beam_search or request.continuations
        is_resumed = request.num_starts > bool(request.sequences) and not forks_at_prompt
        if is_resumed and (self.has_state or any(self._group_limits)):
            # The first sample has left the prompt's end behind, so the others may compute it again.
            return rows * (self._blocks(request.prompt_len, new_tokens, 1) + image_blocks)
        return self._blocks(request.prompt_len, new_tokens, rows) + image_blocks

    def _image_blocks(self, request: Request) -> int:
        """Return what windows hold beyond their limits, while one step computes a whole image."""
        if request.images is None or not (runs := request.images.bidirectional):
            return 0
        blocks = self._blocks_in(max(end - start for start, end in runs)) + 1
        return sum(
            max(0, min(blocks, self._blocks_in(request.prompt_len) + 1 - limit)) * groups
            for limit, groups in self._group_limits.items()
            if limit
        )

    def _blocks(self, prompt_tokens: int, new_tokens: int, rows: int) -> int:
        """Return the blocks for so many new tokens in so many rows. The last has no K and V."""
        length = self._blocks_in(prompt_tokens + new_tokens - 1)
        own = length - prompt_tokens // self.tokens_per_block
        further_rows = rows - 1 if new_tokens > 1 else 0
        return sum(
            (min(length, limit or length) + min(own, limit or own) * further_rows) * groups
            for limit, groups in self._group_limits.items()
        )


def _hit_limit(request: Request) -> int | None:
    """Return the longest prefix hit allowed. `hit_limit` never exceeds `max_reuse()`."""
    return request.max_reuse() if request.hit_limit is None else request.hit_limit
