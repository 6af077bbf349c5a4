"""Anthropic's Messages API."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field
from pydantic_core import from_json

from kvgrove.models.tokenizer import Tokenizer
from kvgrove.outputs import Output, Result
from kvgrove.params import Chat
from kvgrove.serve.diagnostics import Diagnosis
from kvgrove.serve.protocol import (
    MAX_TOOLS,
    BlockFormatter,
    ChatBuilder,
    ContentBlock,
    ConversationName,
    Fields,
    Function,
    Json,
    OutputFormat,
    ProtocolRequest,
    ResponseId,
    Stops,
    named_event,
)
from kvgrove.serve.service import APIError, Breakpoint, Prompt

_TTLS_S = {"5m": 300.0, "1h": 3600.0}
_MAX_STOP_BYTES = 1024
_THREADS_REFUSED = "thread_unsupported_request"
"""With this code, the client sends the whole conversation again without a thread."""

_MARKER = "\N{LATIN LETTER ALVEOLAR CLICK}"
"""Is inserted after a breakpoint, to make `Breakpoint.changed`. It is valid as a tool's name, and
hardly ever begins a text."""

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTA_NAMES = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _CacheControl(Fields):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] = "5m"


class _Cacheable(Fields):
    cache_control: _CacheControl | None = None


class _Text(_Cacheable):
    ignored = {"parsed_output"}
    neutral = {"citations": [[]]}

    type: Literal["text"] = "text"
    text: str


def _as_blocks(content: object) -> object:
    if isinstance(content, str) or content == []:  # An empty message is still a turn.
        return [{"type": "text", "text": content or ""}]
    return content


_Texts = Annotated[list[_Text], Field(fail_fast=True), BeforeValidator(_as_blocks)]


class _ImageSource(Fields):
    ignored = {"media_type"}  # The data tells its own format.

    type: Literal["base64", "url"]
    data: str | None = Field(None, repr=False)
    url: str = Field("", repr=False)


class _Image(_Cacheable):
    type: Literal["image"]
    source: _ImageSource

    def as_part(self) -> Json:
        if self.source.type == "url":
            return {"type": "image", "url": self.source.url}
        return {"type": "image", "base64": self.source.data or ""}


class _Thinking(_Cacheable):
    ignored = {"signature"}

    type: Literal["thinking"]
    thinking: str


class _ToolUse(_Cacheable):
    neutral = {"caller": [{"type": "direct"}]}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(_Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[_Text | _Image], Field(fail_fast=True), BeforeValidator(_as_blocks)
    ] = []
    is_error: bool = False


_InputBlock = Annotated[
    _Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")
]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_InputBlock], Field(fail_fast=True), BeforeValidator(_as_blocks)]


class _Tool(Function, _Cacheable):
    ignored = {"eager_input_streaming"}
    neutral = {"defer_loading": [False], "allowed_callers": [["direct"]], "input_examples": [[]]}

    type: Literal["custom"] = "custom"
    parameters: Json | None = Field(alias="input_schema")


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Fields):
    neutral = {"display": ["summarized"]}

    type: Literal["enabled", "adaptive", "disabled"]

    @classmethod
    def refusal(cls, name: str) -> APIError:
        if name != "budget_tokens":
            return super().refusal(name)
        text = "'budget_tokens' is not supported: use the type 'adaptive', and max_tokens"
        return APIError(400, text, name, "unsupported_parameter")


class _OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat = OutputFormat(type="text")


class _Diagnostics(Fields):
    previous_message_id: ResponseId | None = None


class _Metadata(BaseModel, strict=True, frozen=True, defer_build=True):
    """Unlike `Fields`, it ignores unknown keys, since no metadata can change an answer."""

    user_id: ConversationName | None = None


class CountTokensRequest(ProtocolRequest, _Cacheable):
    id_prefix = "msg_"
    ignored = ProtocolRequest.ignored | {"inference_geo", "speed"}

    system: _Texts = []
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig = _OutputConfig()
    chat_template_kwargs: Json = {}
    max_tokens: int | None = None
    stop_sequences: Stops = []
    diagnostics: _Diagnostics = _Diagnostics()
    metadata: _Metadata = _Metadata()

    @classmethod
    def refusal(cls, name: str) -> APIError:
        if name != "thread":
            return super().refusal(name)
        text = "'thread' is not supported: nothing is stored, so send all the messages each time"
        return APIError(400, text, name, _THREADS_REFUSED)

    def prompts(self) -> list[Prompt]:
        chat = self._chat(self.tools)
        if chat.continued_text and self.output_config.format.type != "text":
            text = "an output format cannot continue the assistant's last message: leave one out"
            raise APIError(400, text, "output_config")
        if self.tool_choice.name and self.tool_choice.type != "tool":
            raise APIError(400, "a tool_choice with a name needs the type 'tool'", "tool_choice")
        return [chat]

    def sampling_options(self) -> Json:
        stop = {"stop": self.stop_sequences} if self.stop_sequences else {}
        grammar = self.output_config.format.sampling_options("output_config.format")
        return super().sampling_options() | grammar | stop

    def breakpoints(self) -> list[Breakpoint]:
        """Return the last breakpoint of each ttl, which covers the earlier ones."""
        blocks = [part for _, block in self._blocks() for part in _with_parts(block)]
        items = [*self.tools, *blocks, self]  # In the prompt's order. `self` stands for its end.
        last_indices = {
            item.cache_control.ttl: index for index, item in enumerate(items) if item.cache_control
        }
        breakpoints = []
        for ttl, index in last_indices.items():
            later = (block for block in items[index + 1 :] if isinstance(block, _Text))
            changed = None
            if index < len(self.tools):
                extra = self.tools[index].model_copy(update={"name": _MARKER})
                changed = self._chat([*self.tools[: index + 1], extra, *self.tools[index + 1 :]])
            elif (text := next(later, None)) is not None:
                changed = self._chat(self.tools, text)
            breakpoints.append(Breakpoint(changed, _TTLS_S[ttl]))
        return breakpoints

    def comparison_id(self) -> str | None:
        return self.diagnostics.previous_message_id

    def conversation(self) -> str | None:
        return super().conversation() or self.metadata.user_id or None

    def formatter(self, response_id: str, tokenizer: Tokenizer | None) -> "_Formatter":
        return _Formatter(self, response_id, tokenizer)

    @staticmethod
    def error_body(error: APIError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        body: Json = {"type": kind, "message": error.message}
        if error.code:
            body["details"] = {"error_code": error.code}
        if error.result is not None:
            body["result"] = error.result
        return {"type": "error", "error": body}

    @classmethod
    def error_events(cls, error: APIError, events_sent: int) -> bytes:
        return named_event(cls.error_body(error))

    def _blocks(self) -> list[tuple[str, _InputBlock]]:
        blocks = [(message.role, block) for message in self.messages for block in message.content]
        return [*(("system", block) for block in self.system if block.text), *blocks]

    def _chat(self, tools: list[_Tool], changed: _Text | None = None) -> Chat:
        """Return the chat, with a marker before the text of `changed`."""

        def content(part: _Text | _Image) -> str | Json:
            if isinstance(part, _Image):
                return part.as_part()
            return _MARKER + part.text if part is changed else part.text

        builder = ChatBuilder()
        for role, block in self._blocks():
            if isinstance(block, _Text | _Image):
                builder.add_content(role, [content(block)])
            elif isinstance(block, _ToolResult):
                # Templates have no place for the flag, so the model is told in words.
                flag = ["Error:"] if block.is_error else []
                builder.add_result(block.tool_use_id, [*flag, *map(content, block.content)])
            elif role != "assistant":
                raise APIError(400, f"only the assistant's messages can have {block.type} blocks")
            elif isinstance(block, _Thinking):
                builder.add_reasoning(block.thinking)
            else:
                builder.add_call(block.id, block.name, block.input)
        keywords: Json = {}
        if self.thinking is not None:
            keywords["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config.effort:
            keywords["reasoning_effort"] = self.output_config.effort
        choice = self.tool_choice
        choices: Json = {"any": "required", "tool": {"name": choice.name}}
        return Chat(
            builder.messages(),
            tools=[tool.for_template() for tool in tools],
            tool_choice=choices.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=self.messages[-1].role == "assistant",
            template_kwargs=keywords | self.chat_template_kwargs,
        )


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=0, lt=2**63)


class _Formatter(BlockFormatter):
    def __init__(
        self, request: CountTokensRequest, response_id: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(request.stream)
        self._request, self._id, self._tokenizer = request, response_id, tokenizer

    def body(self, result: Result) -> Json:
        content = {"content": list(map(_content, self.blocks))}
        return self._empty_message() | content | self._stop_fields(result.outputs[0])

    def first_events(self) -> list[Json]:
        return [{"type": "message_start", "message": self._empty_message()}]

    def opening_events(self, block: ContentBlock) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def delta_event(self, block: ContentBlock, text: str) -> Json:
        kind, name = _DELTA_NAMES[block.kind]
        delta = {"type": kind, name: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closing_events(self, block: ContentBlock) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def last_events(self, result: Result) -> list[Json]:
        stop_fields = self._stop_fields(result.outputs[0])
        delta = {"type": "message_delta", "delta": stop_fields, "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def _empty_message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._request.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            "diagnostics": _diagnostics(self.prefill.diagnosis),
        }

    def _usage(self) -> Json:
        """Split the prompt into the hit, what a breakpoint keeps after it, and the rest."""
        prefill = self.prefill
        created = max(0, prefill.retained_tokens - prefill.cached_tokens)
        return {
            "input_tokens": len(prefill.token_ids) - prefill.cached_tokens - created,
            "cache_read_input_tokens": prefill.cached_tokens,
            "cache_creation_input_tokens": created,
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens},
        }

    def _stop_fields(self, output: Output) -> Json:
        reason, sequence = None, None
        if output.finish_reason == "length":
            is_at_limit = self.output_tokens == self._request.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif output.finish_reason == "stop":
            sequence = self._stop_sequence(output)
            if sequence:
                reason = "stop_sequence"
            else:
                reason = "tool_use" if output.tool_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_sequence(self, output: Output) -> str | None:
        """Return the first of the stop sequences that the last token completes."""
        tokenizer, request = self._tokenizer, self._request
        if not request.stop_sequences or tokenizer is None:
            return None
        if output.token_ids[-1] == tokenizer.eos_token_id and not request.ignore_eos:
            return None
        tokens = output.token_ids[-_MAX_STOP_BYTES:]
        spelt = [(tokenizer.token_bytes(token), tokenizer.has_text(token)) for token in tokens]
        starts = {}
        for stop in request.stop_sequences:
            # A special token has no text, and counts only for a stop sequence that names it.
            wanted = stop.encode()
            pieces = [piece if has_text or piece in wanted else b"" for piece, has_text in spelt]
            text = b"".join(pieces)
            last_start = len(text) - len(pieces[-1])
            if (start := text.find(wanted, max(0, last_start + 1 - len(wanted)))) >= 0:
                starts[stop] = start - last_start
        return min(starts, key=starts.__getitem__, default=None)


def _with_parts(block: _InputBlock) -> list[_Cacheable]:
    return [*block.content, block] if isinstance(block, _ToolResult) else [block]


def _content(block: ContentBlock) -> Json:
    if block.kind == "call":
        arguments = from_json(block.text or "{}")
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        # Nothing is signed, but some clients send back no thinking that lacks a signature.
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    return {"type": "text", "text": block.text}


def _diagnostics(diagnosis: Diagnosis | None) -> Json | None:
    """The protocol has no type for an eviction, so that is `unavailable` with a reason."""
    if diagnosis is None or diagnosis.cause is None:
        return None
    if diagnosis.cause == "not_found":
        return {"cache_miss_reason": {"type": "previous_message_not_found"}}
    reason: Json = {"type": diagnosis.cause}
    if not diagnosis.cause.endswith("_changed"):
        reason = {"type": "unavailable", "reason": diagnosis.cause}
    reason["cache_missed_input_tokens"] = diagnosis.missed_tokens
    reason["matched_tokens"] = diagnosis.matched_tokens
    return {"cache_miss_reason": reason}
