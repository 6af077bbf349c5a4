"""The options of a beam request."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from kvgrove import checks
from kvgrove._native import MAX_WIDTH
from kvgrove.errors import InvalidArgumentError
from kvgrove.request.trie import TokenTrie


@dataclass(frozen=True, slots=True, kw_only=True)
class BeamSearch:
    """Search for the likeliest continuations, by transformers' scoring and stopping rules."""

    width: int
    """The number of beams, up to 4,096."""

    max_tokens: int | None = None
    """The most new tokens. In an engine, the model's context and the pool's size limit them too."""

    length_penalty: float = 1.0
    """A result scores `sum of log-probabilities / new tokens ** length_penalty`."""

    early_stopping: bool | Literal["never"] = False
    """With `width` results in hand, stop at once (`True`), when no beam is likely to beat one
    (`False`), or when none can (`"never"`)."""

    num_return: int | None = None
    """The number of results. It defaults to `width`."""

    allowed: TokenTrie | None = None
    """The only sequences to return. A result then ends with its entry, and EOS means nothing.
    One that the token limit cuts off is the start of an entry, and has no `entry`."""

    exclude: Collection[int] = ()
    """The indices of entries of `allowed` that this search must not return."""

    eos_token_ids: int | Collection[int] | None = None
    """Tokens that end a result, in place of the model's own."""

    ignore_eos: bool = False
    """Whether no token ends a result."""

    def __post_init__(self) -> None:
        width = checks.integer("width", self.width, 1, MAX_WIDTH)
        penalty = checks.real("length_penalty", self.length_penalty, -16, 16)
        exclude = () if self.exclude is None else checks.integers("exclude", self.exclude)
        checks.settle(self, width=width, length_penalty=penalty, exclude=exclude)
        if self.max_tokens is not None:
            checks.settle(self, max_tokens=checks.integer("max_tokens", self.max_tokens, 1))
        if self.num_return is not None:
            checks.settle(self, num_return=checks.integer("num_return", self.num_return, 1, width))
        if self.eos_token_ids is not None:
            checks.settle(self, eos_token_ids=checks.integers("eos_token_ids", self.eos_token_ids))
        checks.choice("early_stopping", self.early_stopping, True, False, "never")
        checks.instance("ignore_eos", self.ignore_eos, bool)
        if self.allowed is not None:
            entries = len(checks.instance("allowed", self.allowed, TokenTrie))
            if exclude and exclude[-1] >= entries:
                raise InvalidArgumentError(
                    f"exclude names entry {exclude[-1]}, but the trie has {entries} entries"
                )
        elif exclude:
            raise InvalidArgumentError("exclude names entries of a trie, but `allowed` gives none")
