"""vLLM's `/render` routes, from which llm-d's router gets the tokens that it looks up."""

from collections.abc import Sequence

import anyio.to_thread
from pydantic_core import to_json

from kvgrove.engine.engine import Engine
from kvgrove.params import Chat
from kvgrove.serve.protocol import Json
from kvgrove.serve.service import Prompt


async def render(engine: Engine, prompts: Sequence[Prompt], salt: bytes | None) -> bytes:
    """Return what a chat would run on, or a list of that for a completion's prompts."""
    rendered: list[Json] = []
    for prompt in prompts:
        rendered.append({"token_ids": await engine.tokenize(prompt, salt=salt)})
        if isinstance(prompt, Chat) and prompt.images:
            spans = await engine.media(prompt, salt=salt)
            places = [{"offset": span.start, "length": span.end - span.start} for span in spans]
            rendered[-1]["features"] = {
                "mm_hashes": {"image": [span.digest.hex() for span in spans]},
                "mm_placeholders": {"image": places},
            }
    is_chat = any(isinstance(prompt, Chat) for prompt in prompts)
    return await anyio.to_thread.run_sync(to_json, rendered[0] if is_chat else rendered)
