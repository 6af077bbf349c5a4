"""Text and chat messages to token ids, and back.

A chat is rendered to one text, and then encoded. If a message has the name of a control token, such
as `<|im_end|>`, a `BREAK` is put inside that name first. The text is encoded in pieces between the
breaks, so only the template's own names become control tokens.
"""

import copy
import hashlib
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING, Any, Self, cast

import tokenizers

from kvgrove.errors import ArgumentTypeError, InvalidArgumentError
from kvgrove.grammar import names_pattern
from kvgrove.images import image_parts, is_image_part, without_images
from kvgrove.models.response_format import CALL_FORMATS, REASONING_FIELDS, ResponseFormat
from kvgrove.params import Chat, check_messages, message_texts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PRINTED_MARKER = re.compile(r"""(?<!text['"]: ['"])kvgrovetext(\d+x\d+)x""")
"""A marker that a template has printed as text, and not inside the `repr` of a content part."""

BREAK = "\udfff"
"""A lone surrogate, which no valid text has."""


class Tokenizer:
    """A transformers tokenizer that threads may share. No call waits for another.

    It takes `tokenizer` for its own, since anybody else's call could turn truncation on.
    `parsers` names the formats of tool calls and of reasoning, where they are not to be detected.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        parsers: tuple[str | None, str | None] = (None, None),
    ) -> None:
        self._tokenizer = tokenizer
        # Ids may have gaps, so the tokenizer's length is no bound.
        self._max_id = max(tokenizer.get_vocab().values())
        self._bytes: dict[int, bytes] = {}
        self._parsers = parsers
        self.bos_token_id: int | None = tokenizer.bos_token_id
        self.eos_token_id: int | None = tokenizer.eos_token_id
        self.backend: tokenizers.Tokenizer
        """The tokenizer in the form that `DecodeStream` takes."""

        if tokenizer.is_fast:
            self.backend = tokenizer.backend_tokenizer
            added = self.backend.get_added_tokens_decoder().items()
            self._special = {index: token.content for index, token in added if token.special}
        else:
            self.backend = _python_backend(self.decode, self._max_id)
            ids = tokenizer.all_special_ids
            self._special = dict(zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True))
        # The first encoding turns truncation and padding off, which fails while another thread is
        # inside. Later calls change nothing, and so need no lock.
        self.encode("")

    @property
    def has_chat_template(self) -> bool:
        """Whether `encode_chat` can be used."""
        return bool(self._tokenizer.chat_template)

    def vocabulary(self) -> dict[str, int]:
        """Return each token's id, by its name."""
        return self._tokenizer.get_vocab()

    def token_names(self, token_ids: list[int]) -> list[str]:
        """Return the tokens as the vocabulary spells them."""
        return cast(list[str], self._tokenizer.convert_ids_to_tokens(token_ids))

    def describe(self) -> dict[str, Any]:
        """Return its class, its chat template and its special tokens, and none of its paths."""
        stock = self._tokenizer
        names = dict.fromkeys(["bos_token", "eos_token", "pad_token"]) | stock.special_tokens_map
        return {
            "tokenizer_class": type(stock).__name__,
            "chat_template": stock.chat_template,
            **names,
        }

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of `text`, with the special tokens that the model expects, such as BOS."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"text must be a str, not {type(text).__name__}")
        return self._encode(text, add_special_tokens=add_special_tokens)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]] | Chat) -> list[int]:
        """Return the ids of a conversation, up to where the assistant's next answer begins."""
        if any(image_parts(messages.messages if isinstance(messages, Chat) else messages)):
            raise InvalidArgumentError(
                "only the model knows an image's tokens: use engine.tokenize"
            )
        return self.encode_rendered(self.render_chat(messages))

    def render_chat(self, chat: Sequence[Mapping[str, Any]] | Chat) -> str:
        """Return a conversation's text. Control tokens' names in its messages get a `BREAK`."""
        if not isinstance(chat, Chat):
            check_messages(chat)
        if not self.has_chat_template:
            raise InvalidArgumentError("the model has no chat template: pass text or token ids")
        # An earlier answer's `text` can have these names, and templates look for them there, so
        # they get no `BREAK` in an assistant's content.
        control = self.response_format.control_tokens
        kept = {name for name, token in control.items() if self.has_text(token)}
        options: dict[str, Any] = {"add_generation_prompt": True}
        if isinstance(chat, Chat):
            reasoning = self.response_format.reasoning
            kept &= {reasoning.open, reasoning.close} if reasoning else set()
            messages, options = self._adapted_answers(chat.messages), self._template_options(chat)
        else:
            messages = chat
        messages = [self._escaped_message(message, kept) for message in without_images(messages)]
        messages = self._in_template_form(messages, options)
        if isinstance(chat, Chat):
            self._require_tools_printed(messages, options)
        return self._render(messages, options)

    def encode_rendered(self, text: str) -> list[int]:
        """Return the ids of what `render_chat` gave. No token spans a `BREAK`."""
        first, *pieces = text.split(BREAK)
        # The template has written BOS, if the model wants one.
        token_ids = self._encode(first, add_special_tokens=False)
        # SentencePiece puts a space before a text, so each piece is encoded after a line break.
        newline = self._encode("\n", add_special_tokens=False) if pieces else []
        encoded: dict[str, list[int]] = {}
        for piece in pieces:
            if piece not in encoded:
                ids = self._encode(f"\n{piece}", add_special_tokens=False)
                if ids[: len(newline)] != newline:
                    ids = newline + self._encode(piece, add_special_tokens=False)
                encoded[piece] = ids[len(newline) :]
            token_ids += encoded[piece]
        return token_ids

    def configured(
        self, chat_template: str | None, tool_call_parser: str | None, reasoning_parser: str | None
    ) -> Self:
        """Return a tokenizer with another chat template or other formats. None keeps each."""
        stock = copy.copy(self._tokenizer)
        stock.chat_template = chat_template or stock.chat_template
        calls, reasoning = self._parsers
        return type(self)(stock, (tool_call_parser or calls, reasoning_parser or reasoning))

    @cached_property
    def response_format(self) -> ResponseFormat:
        """How the model writes its reasoning and its tool calls."""
        stock = self._tokenizer
        templates = stock.chat_template or ""
        declared = getattr(stock, "chat_control_tokens", None) or ()
        # Other added tokens are words or white space, which messages may use.
        added = {
            name: token
            for name, token in stock.get_added_vocab().items()
            if token in self._special or name in declared or re.fullmatch(r"<.+>|\[.+\]", name)
        }
        texts = templates.values() if isinstance(templates, dict) else [templates]
        response_template = getattr(stock, "response_template", None)
        return ResponseFormat(
            "\n".join([*texts, *declared]), response_template, added, *self._parsers
        )

    def has_text(self, token_id: int) -> bool:
        """Return whether `decode` keeps the token."""
        return token_id <= self._max_id and token_id not in self._special

    @cached_property
    def control_ids(self) -> dict[str, int]:
        """The ids of the special tokens and of the response format's control tokens, by name."""
        special = {name: token for token, name in self._special.items()}
        return special | self.response_format.control_tokens

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        """Matches any name in `control_ids`."""
        return re.compile(names_pattern(self.control_ids))

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Return the text of `token_ids`, with its spaces as they are.

        Ids that the tokenizer lacks give no text: models often pad their vocabularies.
        """
        known = [token for token in token_ids if 0 <= token <= self._max_id]
        text = self._tokenizer.decode(
            known, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return cast(str, text)

    def token_bytes(self, token_id: int) -> bytes:
        """Return what a token adds to the text before it, which may be part of a character.

        A special token gives its name, and an id that the tokenizer lacks gives nothing.
        """
        if (known := self._bytes.get(token_id)) is None:
            if not 0 <= token_id <= self._max_id:
                return b""
            known = self._bytes[token_id] = self._spell(token_id)
        return known

    def _template_options(self, chat: Chat) -> dict[str, Any]:
        kwargs = chat.template_kwargs or {}
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        for name in kwargs.keys() & {*arguments, "messages", "conversations"} - {"documents"}:
            raise InvalidArgumentError(f"template_kwargs cannot set {name!r}")
        options: dict[str, Any] = self._escaped({**kwargs, "tools": chat.tools or None})
        options["add_generation_prompt"] = not chat.continue_final_message
        options["continue_final_message"] = chat.continue_final_message
        return options

    def _adapted_answers(
        self, messages: Sequence[Mapping[str, Any]]
    ) -> Sequence[Mapping[str, Any]]:
        """Put earlier answers in the form that the model's template asks for."""
        calls, result = self.response_format.calls, []
        for message in messages:
            reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
            if reasoning and calls is CALL_FORMATS["openai"] and "tool_calls" in message:
                # gpt-oss's template has one place for all the text before a call.
                reasoning = "\n".join(filter(None, [str(reasoning), *message_texts(message)]))
                message = {**message, "content": ""}
            result.append(
                {**message, **dict.fromkeys(REASONING_FIELDS if reasoning else (), reasoning)}
            )
        is_mistral = calls is not None and calls.fields is CALL_FORMATS["mistral"].fields
        return _with_mistral_ids(result) if is_mistral else result

    def _escaped_message(self, message: Mapping[str, Any], kept: set[str]) -> dict[str, Any]:
        escaped: dict[str, Any] = self._escaped(message)
        if message["role"] == "assistant" and message.get("content"):
            escaped["content"] = self._escaped(message["content"], kept)
        if len(texts := message_texts(escaped)) > 1:
            # A template may join the parts, and so the halves of a name.
            find = self.control_pattern.findall
            if len(find("".join(map(str.strip, texts)))) > sum(len(find(text)) for text in texts):
                for part in escaped["content"][:-1]:
                    if not is_image_part(part):
                        part["text"] += BREAK
        return escaped

    def _escaped(self, value: Any, kept: Collection[str] = ()) -> Any:
        """Return a copy of `value` whose strings cannot be encoded as control tokens.

        transformers' `sanitize_control_tokens` misses keys, and names that a template quotes.
        """
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item, kept) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item, kept) for item in value]
        if not isinstance(value, str):
            return value

        def escape(match: re.Match[str]) -> str:
            name = match[0]
            return name if name in kept or len(name) < 2 else f"{name[:-1]}{BREAK}{name[-1]}"

        _require_unicode(value)
        # One name can contain another.
        while (escaped := self.control_pattern.sub(escape, value)) != value:
            value = escaped
        return value

    def _require_tools_printed(
        self, messages: Sequence[Mapping[str, Any]], options: dict[str, Any]
    ) -> None:
        """Raise if the template drops a tool or one of the latest calls. Markers stand for them."""

        def marked(kind: str, items: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
            return [
                {**item, "function": {**item["function"], "name": f"kvgrove{kind}{index}x"}}
                for index, item in enumerate(items)
            ]

        tools, calls, messages = marked("tool", options["tools"] or ()), [], list(messages)
        if with_calls := [index for index, turn in enumerate(messages) if "tool_calls" in turn]:
            calls = marked("call", messages[with_calls[-1]]["tool_calls"])
            messages[with_calls[-1]] = {**messages[with_calls[-1]], "tool_calls": calls}
        if not (tools or calls):
            return
        text = self._render(messages, options | {"tools": tools or None})
        printed = set(re.findall(r"kvgrove(?:tool|call)\d+x", text))
        if any(tool["function"]["name"] not in printed for tool in tools):
            raise InvalidArgumentError(
                "the chat template leaves out tools, so the model would not see them: give the "
                "engine a chat_template that takes tools"
            )
        if any(call["function"]["name"] not in printed for call in calls):
            raise InvalidArgumentError(
                f"the chat template drops a tool call of message {with_calls[-1]}"
            )

    def _render(self, messages: Sequence[Mapping[str, Any]], options: dict[str, Any]) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                [dict(message) for message in messages], tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidArgumentError(
                f"the chat template rejects the messages: {error}".replace(BREAK, "")
            ) from error
        return cast(str, text)

    def _in_template_form(
        self, messages: Sequence[Mapping[str, Any]], options: dict[str, Any]
    ) -> Sequence[Mapping[str, Any]]:
        """Give each message its content in the form that the template prints: text, or parts.

        A template that gets the other form may skip it without an error, and the form can differ
        by role. So the template is tried on the conversation with markers in place of its texts.
        """
        with_text = {index for index, message in enumerate(messages) if any(message_texts(message))}
        # Empty parts get no marker, and a template for text would print their `repr`.
        messages = [
            {**message, "content": ""}
            if message.get("content") and not (any(message_texts(message)) or _has_image(message))
            else message
            for message in messages
        ]
        as_given = self._printed(messages, options)
        if not (missing := with_text - (as_given or set())):
            return messages
        converted = self._printed(_with_other_form(messages, missing), options)
        if as_given is None and converted is None:
            return messages  # Rendering them reports the template's own error.
        missing &= converted or set()
        printed = missing | (as_given or set())
        result = _with_other_form(messages, missing)
        if as_given is None:
            printed = self._printed(result, options) or set()
        # Templates leave out some turns on purpose, such as the text beside an earlier tool call.
        roles = {messages[index]["role"] for index in printed}
        for index in sorted(with_text - printed):
            role = messages[index]["role"]
            if role not in roles and not messages[index].get("tool_calls"):
                raise InvalidArgumentError(
                    f"the chat template drops the text of message {index}, whose role is {role!r}"
                )
        return result

    def _printed(
        self, messages: Sequence[Mapping[str, Any]], options: dict[str, Any]
    ) -> set[int] | None:
        """Return the indices of the messages whose text is printed, or None on an error."""
        marked, keys = list(messages), {}
        for index, message in enumerate(messages):
            if any(texts := message_texts(message)):
                keys[index] = [f"{index}x{part}" for part in range(len(texts))]
                markers = [f"kvgrovetext{key}x" for key in keys[index]]
                marked[index] = {**message, "content": _with_texts(message["content"], markers)}
        try:
            found = set(_PRINTED_MARKER.findall(self._render(marked, options).lower()))
        except InvalidArgumentError:
            return None
        return {index for index in keys if found.issuperset(keys[index])}

    def _spell(self, token_id: int) -> bytes:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        # A token that comes first may lose its space, so another goes before it.
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        before = self._encode("a", add_special_tokens=False)
        text = cast(str, decode([*before, token_id])).removeprefix(cast(str, decode(before)))
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        name = cast(str, self._tokenizer.convert_ids_to_tokens(token_id))
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}
        return (
            bytes(map(alphabet.__getitem__, name)) if set(name) <= set(alphabet) else text.encode()
        )

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        _require_unicode(text)
        token_ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return token_ids


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(
            f"the text is not valid Unicode: character {error.start} is a lone surrogate"
        ) from None


def _with_mistral_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give calls and results ids of nine letters or digits. Those without ids pair up in order."""

    def short(given: object, numbers: Iterator[int]) -> str:
        text = ascii(given or next(numbers))
        is_short = isinstance(given, str) and re.fullmatch("[A-Za-z0-9]{9}", given)
        return str(given) if is_short else hashlib.sha256(text.encode()).hexdigest()[:9]

    calls, results = count(), count()
    for message in messages:
        if message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id"), results)
        elif "tool_calls" in message:
            message["tool_calls"] = [
                call | {"id": short(call.get("id"), calls)} for call in message["tool_calls"]
            ]
    return messages


def _python_backend(decode: Callable[[Iterable[int]], str], max_id: int) -> tokenizers.Tokenizer:
    """Wrap the `decode` of a tokenizer that is written in Python. Each token is named by its id."""

    class Decoder:
        def decode_chain(self, names: list[str]) -> list[str]:
            return [decode(map(int, names))]

    vocabulary = {str(index): index for index in range(max_id + 1)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    backend.decoder = tokenizers.decoders.Decoder.custom(Decoder())
    return backend


def _has_image(message: Mapping[str, Any]) -> bool:
    return any(image_parts([message]))


def _with_texts(content: str | Sequence[Any], texts: list[str]) -> str | list[Any]:
    """Return content of the same form, with other texts."""
    if isinstance(content, str):
        return texts[0]
    parts = ({"type": "text", "text": text} for text in texts)
    return [part if is_image_part(part) else next(parts) for part in content]


def _with_other_form(
    messages: Sequence[Mapping[str, Any]], indices: set[int]
) -> list[Mapping[str, Any]]:
    """Turn the text of these messages into one part, or their parts into lines of one text."""
    result = list(messages)
    for index in indices:
        if _has_image(message := messages[index]):
            continue
        text = "\n".join(message_texts(message))
        is_text = isinstance(message["content"], str)
        result[index] = {
            **message,
            "content": [{"type": "text", "text": text}] if is_text else text,
        }
    return result
