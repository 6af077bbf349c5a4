"""The end-to-end comparisons: each one's requests, its targets, and the peers' set-ups for it."""

from typing import Literal, NamedTuple

Phase = Literal["prefill", "decode", "whole"]


class Peer(NamedTuple):
    ways: tuple[str, ...] = ("",)
    """The set-ups among which its best has been found. Its runner explains the options."""

    target: float | None = None
    """For decoding or for the whole. Prefill has none."""

    is_slow: bool = False
    """Whether it takes so long that it runs only on request."""


class Work(NamedTuple):
    titles: dict[Phase, str]
    """A row for each phase that is timed."""

    peers: dict[str, Peer]
    requests: int = 1
    shared_tokens: int = 0
    own_tokens: int = 96
    new_tokens: int = 65
    width: int = 1
    is_1b: bool = False
    is_int8: bool = False


OPENVINO = "pipeline=paged", "pipeline=stateful"
STATEFUL_INT8 = "pipeline=stateful compute=f32 kv=f16"
# Wide groups are the fastest, and 192 is the widest that divides all of SmolLM2's rows.
OPENVINO_INT8 = "pipeline=paged group=192", f"{STATEFUL_INT8} group=192"
OPENVINO_INT8_1B = "pipeline=paged group=2048", f"{STATEFUL_INT8} group=512"
LLAMA_CPP = "flash=0", "flash=1"
READ = "by=sum", "by=amax"

WORK = {
    "decode-1": Work(
        {"decode": "Decode, batch 1"},
        {
            "transformers": Peer(target=2.5),
            "openvino": Peer(OPENVINO, 1),
            "llama_cpp": Peer(LLAMA_CPP),
        },
    ),
    "decode-16": Work(
        {"decode": "Decode, batch 16"},
        {
            "transformers": Peer(target=4),
            "openvino": Peer(OPENVINO, 2),
            "llama_cpp": Peer(LLAMA_CPP, 2),
        },
        requests=16,
    ),
    "long": Work(
        {"prefill": "Prefill, 4,000 tokens", "decode": "Decode after 4,000 tokens, batch 1"},
        {"openvino": Peer(OPENVINO), "llama_cpp": Peer(LLAMA_CPP)},
        own_tokens=4000,
        new_tokens=33,
    ),
    "beams": Work(
        {"whole": "16 beams, 1,000 + 32 tokens"},
        {"transformers": Peer(target=20, is_slow=True), "openvino": Peer(("pipeline=paged",), 4)},
        own_tokens=1000,
        new_tokens=32,
        width=16,
    ),
    "chats": Work(
        {"whole": "32 chats over 2,000 shared tokens"},
        {
            "transformers": Peer(target=10, is_slow=True),
            "openvino": Peer(("pipeline=cached",), 2.5),
            "llama_cpp": Peer(("flash=0 unified=1",)),
        },
        requests=32,
        shared_tokens=2000,
        own_tokens=20,
        new_tokens=32,
    ),
    "int8-decode-1": Work(
        {"decode": "Decode, batch 1, 8-bit weights"},
        {"openvino": Peer(OPENVINO_INT8, 1.25), "llama_cpp": Peer(LLAMA_CPP, 1.25)},
        is_int8=True,
    ),
    "int8-decode-16": Work(
        {
            "prefill": "Prefill, 16 prompts of 96 tokens, 8-bit weights",
            "decode": "Decode, batch 16, 8-bit weights",
        },
        {"openvino": Peer(OPENVINO_INT8, 2), "llama_cpp": Peer(LLAMA_CPP, 2)},
        requests=16,
        is_int8=True,
    ),
    "1b": Work(
        {"prefill": "Prefill, 256 tokens, 1B model", "decode": "Decode, batch 1, 1B model"},
        {"openvino": Peer(OPENVINO), "llama_cpp": Peer(LLAMA_CPP), "read": Peer(READ, 1.15)},
        own_tokens=256,
        new_tokens=17,
        is_1b=True,
    ),
    "int8-1b": Work(
        {
            "prefill": "Prefill, 256 tokens, 1B model, 8-bit weights",
            "decode": "Decode, batch 1, 1B model, 8-bit weights",
        },
        {"openvino": Peer(OPENVINO_INT8_1B), "llama_cpp": Peer(LLAMA_CPP), "read": Peer(READ)},
        own_tokens=256,
        new_tokens=17,
        is_1b=True,
        is_int8=True,
    ),
}
