"""What the protocols share: checking a body, sampling fields, and building chats and answers.

Each protocol has a `ProtocolRequest`, which it translates to a `GenerationRequest`, and a
`Formatter`. An unknown field is refused, since it might have changed the answer.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from hashlib import blake2b
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import from_json, to_json

from kvgrove.cache.retention import DEFAULT_PRIORITY, Retention, TokenRange
from kvgrove.grammar import Grammar
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.outputs import Delta, Result
from kvgrove.params import BeamSearch, Sampling
from kvgrove.serve.service import (
    APIError,
    Breakpoint,
    Formatter,
    GenerationRequest,
    Prefill,
    Prompt,
)
from kvgrove.serve.tenants import Tenant

MAX_BIASES = 1024
MAX_PARTS = 8192
MAX_TOOLS = 512

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[list[Stop], Field(max_length=32, fail_fast=True)]
ResponseId = Annotated[str, Field(max_length=256)]
CacheSalt = Annotated[str, Field(min_length=1, max_length=1024)]
ConversationName = Annotated[
    str, AfterValidator(lambda name: name and blake2b(name.encode(), digest_size=16).hexdigest())
]
"""Parses to a digest, so that a name of any length takes little memory. An empty one stays so."""

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_SAMPLING_FIELDS = frozenset(field.name for field in fields(Sampling))
_REPLY_FIELDS = {"n", "logprobs", "prompt_logprobs", "logprobs_mode"}
"""These shape the reply, so the model's defaults never fill them in."""


class Fields(BaseModel):
    """An object in a request's body."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True, defer_build=True)

    ignored: ClassVar[set[str]] = set()
    """Fields that cannot change an answer."""

    neutral: ClassVar[Mapping[str, list[object]]] = {}
    """Fields that are not supported, and the values at which they ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: object) -> object:
        """Refuse unsupported fields, and drop nulls, which stand for the default."""
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        kinds = get_args(cls.model_fields["type"].annotation) if "type" in cls.model_fields else ()
        if kinds and "type" in given and given["type"] not in kinds:
            # Report the unsupported type, and not the unknown fields that come with it.
            raise ValueError(f"the type {given['type']!r:.100} is not supported")
        known = {info.alias or name for name, info in cls.model_fields.items()}
        for name in sorted(given.keys() - known - cls.ignored):
            if given[name] not in cls.neutral.get(name, ()):
                raise cls.refusal(name[:100])
        return given

    @field_validator("messages", "input", "system", mode="before", check_fields=False)
    @classmethod
    def _limit_parts(cls, given: object, info: ValidationInfo) -> object:
        """Count the parts first, since checking them takes the event loop's time."""
        if isinstance(given, list) and max(len(given), _count_parts(given)) > MAX_PARTS:
            text = f"there may be at most {MAX_PARTS} messages, and as many parts in all"
            raise APIError(400, text, info.field_name)
        return given

    @classmethod
    def refusal(cls, name: str) -> APIError:
        return APIError(400, f"{name!r} is not supported", name, "unsupported_parameter")

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            # Each member of a union gives an error, and the deepest is the most specific.
            errors = error.errors(include_url=False, include_input=False)
            name = errors[0]["loc"][:1]
            in_first_field = (each for each in errors if each["loc"][:1] == name)
            fault = max(in_first_field, key=lambda each: len(each["loc"]))
            reason = fault["msg"].removeprefix("Value error, ")[:500]
            if not name:
                raise APIError(400, f"the body must be a JSON object: {reason}") from None
            raise APIError(400, f"{_path(fault['loc'])}: {reason}", str(name[0])) from None


class _Range(Fields):
    start: int
    end: int | None = None
    priority: int = DEFAULT_PRIORITY
    duration_s: float | None = None


class _Retention(Fields):
    ranges: Annotated[list[_Range], Field(max_length=256, fail_fast=True)] = []
    decode_priority: int | None = None
    decode_duration_s: float | None = None


class ProtocolRequest(Fields):
    """The fields that every protocol takes. The engine's own classes check most ranges."""

    ignored = {
        "metadata",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
    id_prefix: ClassVar[str]

    model: str = Field(max_length=1024)
    stream: bool = False

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = Field(0, ge=-1)
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] = {}
    ignore_eos: bool = False
    min_tokens: int = 0
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_BIASES, fail_fast=True)] = []

    cache_salt: CacheSalt | None = Field(None, repr=False)
    prompt_cache_key: ConversationName = ""
    priority: int = Field(0, gt=-(2**63), lt=2**63)
    retention: _Retention | None = None
    kv_transfer_params: Json | None = Field(None, repr=False)

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, given: object) -> object:
        """Count the entries first, since pydantic takes seconds to report many bad ones."""
        if isinstance(given, dict) and len(given) > MAX_BIASES:
            raise APIError(400, f"logit_bias may have at most {MAX_BIASES} tokens", "logit_bias")
        return given

    @abstractmethod
    def prompts(self) -> list[Prompt]: ...

    @abstractmethod
    def formatter(self, response_id: str, tokenizer: Tokenizer | None) -> Formatter: ...

    def sampling_options(self) -> Json:
        """Return the fields of `Sampling` that the request gives."""
        given = self.model_fields_set & _SAMPLING_FIELDS - _REPLY_FIELDS
        options = {name: getattr(self, name) for name in given}
        if self.logit_bias:
            options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        if self.top_k == -1:
            options["top_k"] = 0
        if self.top_p == 0:  # OpenAI keeps the likeliest token.
            options |= {"top_p": 1.0, "top_k": 1}
        if self.seed == -1:  # As in vLLM, -1 asks for no seed.
            options["seed"] = None
        return options

    def decoding(self, options: Json) -> Sampling | BeamSearch:
        return Sampling(**options)

    def breakpoints(self) -> list[Breakpoint]:
        """Return the places up to which the client wants the prompt kept in the cache."""
        return []

    def comparison_id(self) -> str | None:
        """Return the id of the earlier response against which a miss is to be explained."""
        return None

    def conversation(self) -> str | None:
        """Return the name of the conversation of which this is a turn, if the client gives one."""
        return self.prompt_cache_key or None

    def translate(self, tenant: Tenant) -> GenerationRequest:
        retention, breakpoints = None, self.breakpoints()
        if (given := self.retention) is not None:
            if breakpoints:
                raise APIError(400, "retention does not go with a cache's ttl", "retention")
            ranges = [TokenRange(**dict(span)) for span in given.ranges]
            retention = Retention(ranges, given.decode_priority, given.decode_duration_s)
        if self.stream and (self.kv_transfer_params or {}).get("do_remote_decode"):
            text = "do_remote_decode does not go with a stream, which has no kv_transfer_params"
            raise APIError(400, text, "stream")
        response_id, options = new_id(self.id_prefix), self.sampling_options()
        is_prefill_only = options.get("max_tokens") == 0
        return GenerationRequest(
            response_id=response_id,
            tenant=tenant,
            model=self.model,
            prompts=self.prompts(),
            decoding=self.decoding(options | {"max_tokens": 1} if is_prefill_only else options),
            omitted_fields=_SAMPLING_FIELDS - options.keys() - _REPLY_FIELDS,
            is_prefill_only=is_prefill_only,
            stream=self.stream,
            new_formatter=partial(self.formatter, response_id),
            conversation=self.conversation(),
            cache_salt=self.cache_salt,
            priority=self.priority,
            retention=retention,
            breakpoints=breakpoints,
            kv_transfer_params=self.kv_transfer_params,
            comparison_id=self.comparison_id(),
        )

    @staticmethod
    def error_body(error: APIError) -> Json:
        default = "invalid_request_error" if error.status < 500 else "server_error"
        kind = _ERROR_TYPES.get(error.status, default)
        body = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
        return {"error": body if error.result is None else body | {"result": error.result}}

    @classmethod
    @abstractmethod
    def error_events(cls, error: APIError, events_sent: int) -> bytes:
        """Return the end of a stream that has failed."""


class Function(Fields):
    """A tool's definition."""

    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def for_template(self) -> Json:
        names = "name", "description", "parameters", "strict"
        function = {name: getattr(self, name) for name in names if getattr(self, name)}
        function.setdefault("parameters", {"type": "object", "properties": {}})
        return {"type": "function", "function": function}


class OutputFormat(Fields):
    """What the answer's text must be. It constrains the answer, and is not shown to the model."""

    ignored = {"description", "strict"}

    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    name: str | None = None
    json_schema: Json | None = Field(default=None, alias="schema")

    def sampling_options(self, param: str) -> Json:
        """`param` is the request's field that holds the format."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            text = f"{param} has a schema if, and only if, its type is json_schema"
            raise APIError(400, text, param)
        if self.type == "text":
            return {}
        schema = {"type": "object"} if self.json_schema is None else self.json_schema
        return {"grammar": Grammar.json_schema(schema)}


class StructuredOutputs(Fields):
    """vLLM's form of an output format."""

    schema_: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None

    def as_grammar(self) -> Grammar:
        schema = {"type": "object"} if self.json_object else self.schema_
        given = self.schema_, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(value is not None for value in given) != 1:
            text = "structured_outputs needs one of json, json_object, regex, choice and grammar"
            raise APIError(400, text, "structured_outputs")
        if self.regex is not None:
            return Grammar.regex(self.regex)
        if self.choice is not None:
            return Grammar.choice(self.choice)
        if self.grammar is not None:
            return Grammar.lark(self.grammar)
        try:
            parsed: Any = from_json(schema) if isinstance(schema, str) else schema
        except ValueError as error:
            raise APIError(400, f"structured_outputs.json: {error}", "structured_outputs") from None
        return Grammar.json_schema(parsed)


def effort_variables(effort: str | None) -> Json:
    """Return the chat template's variables for OpenAI's effort. Most know only the switch."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def transfer_fields(result: Result) -> Json:
    """Return what a prefill engine adds to an answer, for a proxy to pass to a decode engine."""
    return {"kv_transfer_params": result.kv_transfer_params} if result.kv_transfer_params else {}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class ChatBuilder:
    """Joins a conversation's parts into messages. Adjacent parts of one role share a message.

    A part is a text, or an image as a `Chat` takes it.
    """

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._tool_names: dict[str, str] = {}

    def add_content(self, role: str, parts: Iterable[str | Json]) -> None:
        self._message_of("system" if role == "developer" else role)["content"] += parts

    def add_reasoning(self, text: str) -> None:
        message = self._message_of("assistant")
        message["reasoning"] = message.get("reasoning", "") + text

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        calls = self._message_of("assistant").setdefault("tool_calls", [])
        function = {"name": name, "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        self._tool_names[call_id] = name

    def add_result(self, call_id: str, parts: Iterable[str | Json]) -> None:
        if (name := self._tool_names.get(call_id)) is None:
            raise APIError(400, f"a tool's result names no earlier call: {call_id[:100]!r}")
        result = {"role": "tool", "content": list(parts), "tool_call_id": call_id, "name": name}
        self._messages.append(result)

    def messages(self) -> list[Json]:
        def content(parts: list[Any]) -> str | list[Json]:
            if len(parts) <= 1 and all(isinstance(part, str) for part in parts):
                return "".join(parts)
            return [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]

        return [message | {"content": content(message["content"])} for message in self._messages]

    def _message_of(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


@dataclass
class ContentBlock:
    """A content block of an answer: reasoning, text, or one call, whose text is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""
    id: str = field(default_factory=partial(new_id, ""))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockFormatter(ABC):
    """`Formatter` for a protocol whose answer is a list of blocks, each of which a stream opens,
    extends and closes. A whole answer has the same blocks as a streamed one."""

    prefill: Prefill

    def __init__(self, is_streamed: bool) -> None:
        self.blocks: list[ContentBlock] = []
        self.output_tokens = self.reasoning_tokens = 0
        self.is_incomplete = False
        """Whether the answer was cut short, which leaves its last block unfinished."""

        self._is_streamed = is_streamed
        self._open: ContentBlock | None = None

    @abstractmethod
    def body(self, result: Result) -> Json: ...

    @abstractmethod
    def first_events(self) -> list[Json]: ...

    @abstractmethod
    def opening_events(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def delta_event(self, block: ContentBlock, text: str) -> Json: ...

    @abstractmethod
    def closing_events(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def last_events(self, result: Result) -> list[Json]: ...

    def encode(self, events: list[Json]) -> bytes:
        return b"".join(map(named_event, events)) if self._is_streamed else b""

    def start(self, prompt_index: int, prefill: Prefill) -> bytes:
        self.prefill = prefill
        return self.encode(self.first_events())

    def chunk(self, prompt_index: int, delta: Delta) -> bytes:
        self.output_tokens += len(delta.token_ids)
        events: list[Json] = []
        if delta.reasoning:
            self.reasoning_tokens = self.output_tokens
            events += self._extend("reasoning", delta.reasoning)
        if delta.text:
            events += self._extend("text", delta.text)
        for call in delta.tool_calls:
            events += self._extend("call", to_json(call.arguments).decode(), call.name)
            events += self._close()
        return self.encode(events)

    def end(self, results: list[Result]) -> bytes:
        self.is_incomplete = results[0].outputs[0].finish_reason != "stop"
        return self.encode(self._close() + self.last_events(results[0]))

    def whole(self, results: list[Result]) -> bytes:
        return to_json(self.body(results[0]) | transfer_fields(results[0]))

    def truncated(self, results: list[Result]) -> Json:
        return self.body(results[0])

    def _extend(
        self, kind: Literal["reasoning", "text", "call"], text: str, name: str = ""
    ) -> list[Json]:
        events = []
        if self._open is None or self._open.kind != kind:
            events = self._close()
            self._open = ContentBlock(kind, len(self.blocks), name)
            self.blocks.append(self._open)
            events += self.opening_events(self._open)
        self._open.pieces.append(text)
        return [*events, self.delta_event(self._open, text)]

    def _close(self) -> list[Json]:
        block, self._open = self._open, None
        return [] if block is None else self.closing_events(block)


def named_event(event: Json) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), to_json(event))


def _count_parts(items: list[Any]) -> int:
    """Count the parts, calls and results of messages, at any depth."""
    objects = (item for item in items[: MAX_PARTS + 1] if isinstance(item, dict))
    lists = (value for item in objects for value in item.values() if isinstance(value, list))
    return sum(len(parts) + _count_parts(parts) for parts in lists)


def _path(location: tuple[int | str, ...]) -> str:
    """Return a path such as `messages[0].role`, without pydantic's names for a union's members."""
    steps = (step for step in location if isinstance(step, int) or step.isidentifier())
    path = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in steps)
    return "".join(step for step in path if step != ".str" and not step.startswith("._"))[1:]
