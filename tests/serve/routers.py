"""How llm-d's and Dynamo's routers read KV events, written from the rules in their source.

llm-d/llm-d-router: `pkg/kvevents/pool.go`, `pkg/kvevents/engineadapter/vllm_adapter.go` and
`pkg/kvcache/kvblock/extra_keys.go`. ai-dynamo/dynamo: `lib/kv-router/src/zmq_wire/` and
`lib/kv-router/src/services/indexer/listener.rs`. What they would drop or log fails here. In place
of a chained hash, a block's key is its whole prefix.
"""

import re
from collections import Counter
from itertools import takewhile
from typing import Annotated

import msgspec

Hash = Annotated[int, msgspec.Meta(ge=1)]
Token = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class BlockStored(msgspec.Struct, tag=True):
    block_hashes: list[Hash]
    token_ids: list[Token]
    block_size: int
    parent_block_hash: Hash | None = None
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[str | tuple[str, int]] | None] | None = None


class BlockRemoved(msgspec.Struct, tag=True):
    block_hashes: list[Hash]
    medium: str | None = None


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


Batch = tuple[float, list[BlockStored | BlockRemoved | AllBlocksCleared], int | None]


class Router:
    def __init__(self, block_size):
        self.block_size, self.batches = block_size, 0
        self.AllBlocksCleared(None)

    def receive(self, topic, number, payload):
        assert (len(number), int.from_bytes(number, "big")) == (8, self.batches)
        self.batches += 1
        self.topic = topic.decode()
        for event in msgspec.msgpack.decode(payload, type=Batch)[1]:
            getattr(self, type(event).__name__)(event)

    def AllBlocksCleared(self, event):
        self.keys, self.stores = {}, Counter()

    def BlockStored(self, event):
        hashes, size = event.block_hashes, event.block_size
        assert (size, len(event.token_ids)) == (self.block_size, size * len(hashes))
        assert len({event.parent_block_hash, *hashes}) == len(hashes) + 1
        key = self.parent(event) if event.parent_block_hash else self.root(event)
        for index, (block, extra) in enumerate(
            zip(hashes, event.extra_keys or [None] * len(hashes), strict=True)
        ):
            tokens = event.token_ids[index * size :][:size]
            self.keys[block] = key = (*key, (*tokens, *self.features(extra or [], event)))
            self.stores[event.medium, key] += 1

    def BlockRemoved(self, event):
        self.stores -= Counter((event.medium, self.keys[block]) for block in event.block_hashes)

    def hit(self, key, blocks, media):
        keys = [(*key, *blocks[: end + 1]) for end in range(len(blocks))]
        held = takewhile(lambda key: any(self.stores[medium, key] for medium in media), keys)
        return len(list(held)) * self.block_size

    def blocks(self, rendered):
        """Return each full block's tokens, followed by the images that it overlaps."""
        tokens, size, features = rendered["token_ids"], self.block_size, rendered.get("features")
        images = []
        if features:
            images = list(
                zip(
                    features["mm_hashes"]["image"],
                    features["mm_placeholders"]["image"],
                    strict=True,
                )
            )
        return [
            (
                *tokens[start : start + size],
                *(
                    name
                    for name, place in images
                    if -place["length"] < place["offset"] - start < size
                ),
            )
            for start in range(0, len(tokens) - size + 1, size)
        ]


class LlmD(Router):
    """It hashes the model's name, and every extra key but the adapter's. It counts a block's stores
    in each tier, and knows a parent that any tier has."""

    def root(self, event):
        prefix, pod, model = self.topic.split("@")
        assert (prefix, bool(pod)) == ("kv", True)
        return (event.lora_name or model,)

    def parent(self, event):
        key = self.keys[event.parent_block_hash]
        assert any(self.stores[medium, key] for medium in ("GPU", "CPU", "STORAGE"))
        return key

    def features(self, extra, event):
        own = extra[1:] if extra[:1] == [event.lora_name] else extra
        return [key if isinstance(key, str) else key[0] for key in own]

    def lookup(self, rendered, model, salt=None, media=("GPU", "CPU")):
        blocks = self.blocks(rendered)
        if salt and blocks:
            blocks[0] += (salt,)
        return self.hit((model,), blocks, media)


class Dynamo(Router):
    """It hashes the adapter, a salt that has its prefix, and extra keys of 64 hex digits. A block
    on the device needs its parent there, and one removal drops a block."""

    SALT = "dynamo-cache-salt:"

    def root(self, event):
        first = (event.extra_keys or [None])[0] or []
        salts = [key for key in first if isinstance(key, str) and key.startswith(self.SALT)]
        return (event.lora_name, *salts)

    def parent(self, event):
        key = self.keys[event.parent_block_hash]
        assert event.medium != "GPU" or self.stores["GPU", key]
        return key

    def features(self, extra, event):
        assert event.medium in ("GPU", "CPU", "STORAGE")
        names = [key if isinstance(key, str) else key[0] for key in extra]
        return [name for name in names if re.fullmatch("[0-9a-fA-F]{64}", name)]

    def BlockRemoved(self, event):
        for block in event.block_hashes:
            del self.stores[event.medium, self.keys[block]]

    def lookup(self, rendered, adapter=None, salt=None, media=("GPU", "CPU")):
        return self.hit((adapter, salt) if salt else (adapter,), self.blocks(rendered), media)


async def catch_up(dealer, router):
    """Both ask a replay socket in this way, and stop at an empty payload."""
    await dealer.send_multipart([b"", router.batches.to_bytes(8, "big")])
    while (frames := await dealer.recv_multipart())[3]:
        router.receive(*frames[1:])
