"""Tokenises the texts that follow a context, so that each token belongs to one side."""

from collections.abc import Sequence
from functools import partial

from kvgrove.errors import InvalidArgumentError
from kvgrove.models.tokenizer import Tokenizer

TAIL_CHARS = 256
"""So much of a long context's end is encoded again with each continuation."""

_TAIL_MATCH_TOKENS = 8
"""The end of a context stands for the whole of it, if both end in so many equal tokens."""

_ANCHORS = "\n", "0"
"""What `encode_apart` puts before a text: the first of these that does not merge with it."""


def encode_pairs(
    tokenizer: Tokenizer, context: str, continuations: Sequence[str]
) -> tuple[list[int], list[list[int]]]:
    """Return a context's tokens, and each continuation's, as they are in the two texts joined.

    Spaces at the context's end go to the continuations, since a word's token starts with its space.
    Other white space goes too, if any continuation changes its tokens. All share one context, so
    that their totals can be compared.
    """
    for kept in dict.fromkeys([context.rstrip(" "), context.rstrip()]):
        context_ids = tokenizer.encode(kept, add_special_tokens=False)
        tail, tail_ids = _tail(tokenizer, kept, context_ids)
        moved = context[len(kept) :]
        found = [_after(tokenizer, tail, tail_ids, moved + text) for text in continuations]
        if None not in found:
            return _with_start(tokenizer, context_ids), [each or [] for each in found]
    index = found.index(None)
    raise InvalidArgumentError(
        f"a token spans the end of the context, {context[-20:]!r}, and the start of continuation "
        f"{index}, {continuations[index][:20]!r}: end the context between two words, or pass its "
        "token ids to have the continuations tokenised apart from it"
    )


def encode_context(tokenizer: Tokenizer, context: str) -> list[int]:
    """Return the tokens of a context whose continuations are tokens already."""
    return _with_start(tokenizer, tokenizer.encode(context, add_special_tokens=False))


def encode_apart(tokenizer: Tokenizer, continuations: Sequence[str]) -> list[list[int]]:
    """Return the tokens of texts that follow tokens which are fixed.

    SentencePiece puts a space before a text, so each is encoded after an anchor that is cut off.
    """
    encode = partial(tokenizer.encode, add_special_tokens=False)
    anchors = {anchor: encode(anchor) for anchor in _ANCHORS}

    def encode_one(text: str) -> list[int]:
        found = (_after(tokenizer, anchor, ids, text) for anchor, ids in anchors.items())
        return next(filter(None, found), None) or encode(text)

    return list(map(encode_one, continuations))


def _after(tokenizer: Tokenizer, head: str, head_ids: list[int], text: str) -> list[int] | None:
    """Return the tokens that a text adds to `head`, or `None` if it changes those of `head`."""
    ids = tokenizer.encode(head + text, add_special_tokens=False)
    return ids[len(head_ids) :] if ids[: len(head_ids)] == head_ids else None


def _tail(tokenizer: Tokenizer, text: str, ids: list[int]) -> tuple[str, list[int]]:
    """Return an end of a text and its tokens, so that not all is encoded for each continuation."""
    if len(text) > TAIL_CHARS:
        tail_ids = tokenizer.encode(tail := text[-TAIL_CHARS:], add_special_tokens=False)
        if tail_ids[-_TAIL_MATCH_TOKENS:] == ids[-_TAIL_MATCH_TOKENS:]:
            return tail, tail_ids
    return text, ids


def _with_start(tokenizer: Tokenizer, context_ids: list[int]) -> list[int]:
    return _leading_special_ids(tokenizer) + context_ids or [_start_id(tokenizer)]


def _leading_special_ids(tokenizer: Tokenizer) -> list[int]:
    """Return what goes before a text, such as BOS. An EOS after it has no place in a context."""
    plain, marked = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    starts = range(len(marked) - len(plain) + 1)
    return marked[: next((at for at in starts if marked[at : at + len(plain)] == plain), 0)]


def _start_id(tokenizer: Tokenizer) -> int:
    """Return the token that stands for an empty context."""
    for token in tokenizer.bos_token_id, tokenizer.eos_token_id:
        if token is not None:
            return token
    raise InvalidArgumentError(
        "the context is empty, and the tokenizer has no BOS or EOS token to stand for it"
    )
