"""Conversations in real tokens, found in a log or generated, and a caller who holds them."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, takewhile, zip_longest
from typing import NamedTuple

import numpy as np

from kvgrove.checks import MAX_TOKEN
from kvgrove.replay.callers import GeneratedCaller, Turn
from kvgrove.replay.logs import Ids
from kvgrove.replay.simulate import best_matches, common_tokens
from kvgrove.replay.workload import TIME_UNITS_S, Prompt, Workload

MAX_PAUSE_S = 300
"""A logged pause is cut to this. A caller who stays away for longer is hardly at work."""

_TEMPLATE_TOKENS = 16
"""How many of a prompt's last tokens a chat template may write differently in the next prompt."""

_GENERATED_CONVERSATIONS = 1000


class TurnLengths(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    pause_s: float

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


class Conversation(NamedTuple):
    """Turns, each of whose prompts extends the one before."""

    turns: list[TurnLengths]
    salt: str | None

    shared_tokens: int
    """How much of its first prompt another conversation begins with too."""

    first_tokens: Callable[[], Ids]
    """It returns the start of the first prompt, with at least the shared tokens."""


def generate_conversations(caller: GeneratedCaller) -> list[Conversation]:
    rng, conversations = random.Random(0), []
    system_prompt = np.zeros(caller.shared_tokens, np.int32).view
    for _ in range(_GENERATED_CONVERSATIONS):
        turns, length = list[TurnLengths](), caller.shared_tokens
        for added, output, pause_s in caller.lengths(rng):
            turns.append(TurnLengths(length + added, output, pause_s))
            length += added + output
        if turns:
            conversations.append(Conversation(turns, None, caller.shared_tokens, system_prompt))
    return conversations


class LoggedConversations(NamedTuple):
    conversations: list[Conversation]
    logged_outputs: int
    logged_pauses: int
    """For how many turns the log gave these. The others are assumed."""


def find_conversations(
    workload: Workload, assumed: GeneratedCaller, output_token_s: float
) -> LoggedConversations:
    """Return a log's conversations. Answers' lengths and pauses that it lacks are as in `assumed`.

    A pause is the time between two requests, less `output_token_s` for each token of the answer.
    """
    prompts, times, chains = workload.prompts, workload.times, _chains(workload)
    shared = {chain[0]: 0 for chain in chains}
    for one, other in pairwise(sorted(shared, key=prompts.__getitem__)):
        common = common_tokens(prompts[one], prompts[other], workload.tokens_per_id)
        shared[one], shared[other] = max(shared[one], common), common

    rng, conversations, logged_pauses = random.Random(0), [], 0
    for chain in chains:
        turns = []
        for index, following in zip_longest(chain, chain[1:]):
            length = prompts[index].length
            output, pause_s = assumed.output_tokens.count(rng), assumed.pause_s.draw(rng)
            if (logged := workload.output_tokens[index]) is not None:
                output = max(1, logged)
            elif following is not None:
                output = min(output, prompts[following].length - length)
            if following is not None and workload.time_unit:
                start, end = times[index], times[following]
                if start is not None and end is not None and end > start:
                    gap_s = float(end - start) * TIME_UNITS_S[workload.time_unit]
                    pause_s = min(max(0, gap_s - output * output_token_s), MAX_PAUSE_S)
                    logged_pauses += 1
            turns.append(TurnLengths(length, output, pause_s))
        first = prompts[chain[0]]
        conversations.append(
            Conversation(turns, first.salt, shared[chain[0]], partial(workload.tokens, first))
        )
    logged_outputs = len(prompts) - workload.output_tokens.count(None)
    return LoggedConversations(conversations, logged_outputs, logged_pauses)


def _chains(workload: Workload) -> list[list[int]]:
    """Join each prompt to the conversation whose latest prompt it extends, if there is one."""
    prompts, matches = workload.prompts, best_matches(workload)
    # A trace gives a partial block an id of its own, which the next prompt does not repeat.
    slack = max(workload.tokens_per_id, _TEMPLATE_TOKENS)

    def extends(prompt: Prompt, chain: list[int]) -> bool:
        last = prompts[chain[-1]]
        common = common_tokens(prompt, last, workload.tokens_per_id)
        # Short questions after one system prompt are no conversation.
        repeats_own_tokens = common > matches[chain[0]][0].tokens
        return repeats_own_tokens and common + slack > last.length < prompt.length

    chain_of: list[list[int]] = []
    for index, prompt in enumerate(prompts):
        candidates = (chain_of[match.earlier] for match in matches[index] if match.tokens)
        chain_of.append(next((chain for chain in candidates if extends(prompt, chain)), []))
        chain_of[-1].append(index)
    return [chain for index, chain in enumerate(chain_of) if chain[0] == index]


def cut_to(conversations: Sequence[Conversation], max_tokens: int) -> list[Conversation]:
    """End each conversation before its first turn that is too long. Empty ones are left out."""
    return [
        conversation._replace(turns=turns)
        for conversation in conversations
        if (
            turns := list(
                takewhile(lambda turn: turn.total_tokens <= max_tokens, conversation.turns)
            )
        )
    ]


@dataclass(frozen=True, slots=True)
class SamplingCaller:
    """Draws from conversations, in a run whose token stands for `scale` real ones.

    Each time that a conversation is drawn, all but its shared tokens are new. The draws are the
    same at every scale.
    """

    conversations: Sequence[Conversation]
    scale: int

    def conversation(self, rng: random.Random) -> Iterator[Turn]:
        turns, salt, shared_tokens, first_tokens = rng.choice(self.conversations)
        generator = np.random.default_rng(rng.getrandbits(64))

        def new_tokens(count: int) -> Ids:
            return generator.integers(0, MAX_TOKEN, count, np.int32)

        # A running sum keeps two prefixes apart that differ between the tokens that are taken.
        shared = first_tokens()[:shared_tokens].astype(np.int64) + 1
        sums = np.cumsum(shared * np.arange(1, 2 * len(shared), 2))[self.scale - 1 :: self.scale]
        history = (sums % MAX_TOKEN).astype(np.int32)
        for turn, following in zip_longest(turns, turns[1:]):
            length, output = (max(1, round(tokens / self.scale)) for tokens in turn[:2])
            added = new_tokens(max(0, length - len(history)))
            prompt, answer = np.concatenate([history, added])[:length], new_tokens(output)
            yield Turn(prompt, answer, turn.pause_s, salt)
            # A next prompt that is too short for the answer has dropped it, or its reasoning.
            has_answer = following is not None and turn.total_tokens <= following.prompt_tokens
            history = np.concatenate([prompt, answer]) if has_answer else prompt
