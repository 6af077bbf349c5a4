"""The records of a prompt log. Each gives the tokens of any number of requests.

A record is a prompt, or an object that has one under a known key. A prompt is text, token ids, chat
messages, or a list of prompts. A ShareGPT conversation gives a request for each human turn.
"""

import hashlib
import json
import reprlib
from collections.abc import Iterator

import numpy as np

from kvgrove.checks import MAX_TOKEN
from kvgrove.errors import InvalidArgumentError
from kvgrove.replay.encoders import Chat, Encoder
from kvgrove.replay.fields import as_integer, fields_of, is_number, unexpected
from kvgrove.replay.workload import Ids

# The first that is not empty counts, so token ids win over the text that they came from.
_KEYS = (
    "prompt_token_ids",
    "input_ids",
    "conversations",
    "messages",
    "prompt",
    "instruction",
    "input",
)
# Beside one of those, these hold something else, such as the answer.
_VAGUE_KEYS = ("token_ids", "text", "conversation", "tokens")
_TOKEN_KEYS = ("prompt_token_ids", "input_ids", "token_ids", "tokens")
_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}


def request_fields(record: object) -> dict[str, object]:
    """Return a record as the fields of a request. An OpenAI batch has them in its `body`."""
    if not isinstance(record, dict):
        return {"prompt": record}
    fields = fields_of(record)
    body = fields.get("body")
    return fields | fields_of(body) if isinstance(body, dict) else fields


def logged_prompts(fields: dict[str, object], encoder: Encoder) -> Iterator[Ids]:
    """Yield the tokens of each request that a record holds."""
    key = _prompt_key(fields)
    value, preamble = fields[key], _preamble(fields)
    if key in ("conversations", "conversation"):
        chat = _chat(key, value, preamble)
        for end, turn in enumerate(chat, 1):
            if turn["role"] == "user":
                yield encoder.encode_chat(chat[:end])
            elif turn["role"] not in ("assistant", "system", "tool"):
                raise unexpected("a speaker", "human, gpt, system or tool", turn["role"])
    elif key in _TOKEN_KEYS:
        yield _token_ids(key, value)
    elif key == "messages":
        if chat := _chat(key, value, preamble):
            yield encoder.encode_chat(chat)
    elif key == "instruction":  # Alpaca's form.
        parts = _text(value), _text(fields.get("input"))
        yield _encode(key, "\n\n".join(filter(None, parts)), preamble, encoder)
    else:
        for prompt in value if isinstance(value, list) and _is_batch(value) else [value]:
            yield _encode(key, prompt, preamble, encoder)


def _prompt_key(fields: dict[str, object]) -> str:
    keys = [key for key in _KEYS if key in fields] or [key for key in _VAGUE_KEYS if key in fields]
    if not keys:
        others = f", only {reprlib.repr(list(fields))}" if fields else ""
        raise InvalidArgumentError(
            f"it has no hash_ids, prompt, messages, conversations or prompt_token_ids{others}"
        )
    return next((key for key in keys if fields[key]), keys[0])


def _is_batch(items: list[object]) -> bool:
    return all(isinstance(it, str | list) for it in items) and not all(map(is_number, items))


def _encode(key: str, prompt: object, preamble: str, encoder: Encoder) -> Ids:
    if isinstance(prompt, str):
        if preamble:
            return encoder.encode_chat(_chat(key, [{"role": "user", "content": prompt}], preamble))
        return encoder.encode(_text(prompt))
    if not isinstance(prompt, list):
        raise unexpected(key, "text, token ids or chat messages", prompt)
    if prompt and isinstance(prompt[0], dict):
        return encoder.encode_chat(_chat(key, prompt, preamble))
    return _token_ids(key, prompt)


def _token_ids(key: str, values: object) -> Ids:
    if not isinstance(values, list):
        raise unexpected(key, "a list of token ids", values)
    if set(map(type, values)) != {int} or min(values) < 0 or max(values) > MAX_TOKEN:
        values = list(map(_token_id, values))
    return np.array(values, np.int32)


def _token_id(value: object) -> int:
    token = as_integer(value)
    if token is None or not 0 <= token <= MAX_TOKEN:
        raise unexpected("a token id", f"an integer from 0 to {MAX_TOKEN}", value)
    return token


def _preamble(fields: dict[str, object]) -> str:
    """Return what a request puts before its messages."""
    parts = [_text(fields.get("system")), _text(fields.get("instructions"))]
    if tools := fields.get("tools"):
        parts.append(json.dumps(tools))
    return "\n\n".join(filter(None, parts))


def _chat(key: str, messages: object, preamble: str) -> Chat:
    if not isinstance(messages, list):
        raise unexpected(key, "a list of messages", messages)
    chat = [_turn(f"message {number}", it) for number, it in enumerate(messages, 1)]
    if preamble and chat and chat[0]["role"] == "system":
        chat[0]["content"] += f"\n\n{preamble}"
    elif preamble:
        chat.insert(0, {"role": "system", "content": preamble})
    return chat


def _turn(name: str, message: object) -> dict[str, str]:
    if not isinstance(message, dict):
        raise unexpected(name, "an object with a role and content", message)
    fields = fields_of(message)
    role = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value"))
    if role is None and fields.get("type", "message") != "message":
        return _item_turn(fields)
    if not isinstance(role, str):
        raise unexpected(f"the role of {name}", "text", role)
    role = _text(role).strip().lower()
    role = _ROLES.get(role, role)
    calls = fields.get("tool_calls") or fields.get("function_call")
    if content is None and not calls and role not in ("assistant", "tool"):
        raise unexpected(f"the content of {name}", "text or a list of parts", content)
    return {"role": role, "content": _text(content) + (json.dumps(calls) if calls else "")}


def _item_turn(item: dict[str, object]) -> dict[str, str]:
    """Return the turn for an item of the Responses API that is no message, such as a call."""
    if str(item["type"]).endswith("_output"):
        return {"role": "tool", "content": _text(item.get("output", item))}
    call = {key: item[key] for key in ("name", "arguments", "input") if key in item}
    return {"role": "assistant", "content": json.dumps(call) if call else _text(item)}


def _text(content: object) -> str:
    """Return content as valid text. An image or any other such part becomes a short digest."""
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict):
        if isinstance(text := fields_of(content).get("text"), str):
            return _text(text)
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
    # A logger that cuts text short can leave half of a surrogate pair.
    return "" if content is None else str(content).encode(errors="replace").decode()
