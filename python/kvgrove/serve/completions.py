"""OpenAI's completions with vLLM's additions, and what they share with chat completions."""

import codecs
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field
from pydantic_core import to_json

from kvgrove.models.tokenizer import Tokenizer
from kvgrove.outputs import Delta, Output, Result
from kvgrove.params import BeamSearch, Sampling
from kvgrove.serve.protocol import (
    Fields,
    Json,
    OutputFormat,
    ProtocolRequest,
    Stop,
    Stops,
    StructuredOutputs,
    transfer_fields,
)
from kvgrove.serve.service import APIError, Prefill, Prompt

MAX_CHOICES = 4096
MAX_PROMPTS = 256
MAX_TOP_LOGPROBS = 20

MAX_ECHOES = 16
"""The largest `n` if each choice repeats its prompt. The engine's limits do not count those."""

_DONE = b"data: [DONE]\n\n"

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity, and this is OpenAI's stand-in."""

_BEAM_OPTIONS = {"max_tokens", "ignore_eos", "stop", "grammar"}

AlternativeCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class _StreamOptions(Fields):
    neutral = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: OutputFormat = OutputFormat()


class ChoicesRequest(ProtocolRequest):
    """The fields that completions and chats share."""

    neutral = {
        "add_generation_prompt": [True],
        "best_of": [1],
        "echo": [False],
        "include_stop_str_in_output": [False],
        "modalities": [["text"]],
        "parallel_tool_calls": [False, True],
        "skip_special_tokens": [True],
        "suffix": [""],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
    }

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Stop | Stops = []
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    prompt_logprobs: AlternativeCount | None = None
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0

    @property
    @abstractmethod
    def alternatives(self) -> int | None:
        """How many to report beside each token's log-probability, or `None` for neither."""

    @abstractmethod
    def formatter(self, response_id: str, tokenizer: Tokenizer | None) -> "ChoicesFormatter": ...

    @property
    def prompt_alternatives(self) -> int | None:
        """As `alternatives`, for the prompt's tokens."""
        return self.prompt_logprobs

    def sampling_options(self) -> Json:
        given = self.response_format
        output_format = given.json_schema.model_copy(update={"type": given.type})
        grammar = output_format.sampling_options("response_format")
        if self.structured_outputs is not None:
            if grammar:
                text = "structured_outputs does not go with a response_format"
                raise APIError(400, text, "structured_outputs")
            grammar = {"grammar": self.structured_outputs.as_grammar()}
        return super().sampling_options() | grammar

    def decoding(self, options: Json) -> Sampling | BeamSearch:
        if not self.use_beam_search:
            if self.length_penalty != 1:
                raise APIError(400, "length_penalty needs use_beam_search", "length_penalty")
            logprobs, prompt_logprobs = self.alternatives, self.prompt_alternatives
            return Sampling(n=self.n, logprobs=logprobs, prompt_logprobs=prompt_logprobs, **options)
        # A beam search takes no sampling option, so each must have a value that asks for nothing.
        is_asked = {
            name: getattr(self, name) != ProtocolRequest.model_fields[name].default
            for name in sorted(options.keys() - _BEAM_OPTIONS - {"seed"})
        }
        is_asked |= {
            "top_k": self.top_k > 0,
            "temperature": self.temperature not in (0, 1),
            "logprobs": bool(self.alternatives),
            "prompt_logprobs": self.prompt_alternatives is not None,
        }
        if name := next((name for name in is_asked if is_asked[name]), None):
            raise APIError(400, f"this {name} does not go with use_beam_search", name)
        options = {name: options[name] for name in options.keys() & _BEAM_OPTIONS}
        return BeamSearch(width=self.n, length_penalty=self.length_penalty, **options)

    @classmethod
    def error_events(cls, error: APIError, events_sent: int) -> bytes:
        return _event(cls.error_body(error)) + _DONE


class CompletionRequest(ChoicesRequest):
    id_prefix = "cmpl-"

    prompt: Any
    max_tokens: int = Field(16, ge=0, lt=2**63)
    logprobs: AlternativeCount | None = None
    echo: bool = False

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompt_alternatives(self) -> int | None:
        counts = self.prompt_logprobs, self.logprobs if self.echo else None
        return max((count for count in counts if count is not None), default=None)

    @property
    def repeats_prompt(self) -> bool:
        return self.echo or self.prompt_logprobs is not None

    def decoding(self, options: Json) -> Sampling | BeamSearch:
        if not self.max_tokens and not self.repeats_prompt:
            raise APIError(400, "a max_tokens of 0 needs echo or prompt_logprobs", "max_tokens")
        if self.repeats_prompt and self.n > MAX_ECHOES:
            raise APIError(400, f"with echo or prompt_logprobs, n is at most {MAX_ECHOES}", "n")
        return super().decoding({"max_tokens": self.max_tokens} | options)

    def prompts(self) -> list[Prompt]:
        prompts = [self.prompt] if _is_prompt(self.prompt) else self.prompt
        if not isinstance(prompts, list) or not all(map(_is_prompt, prompts[:MAX_PROMPTS])):
            raise APIError(400, "prompt must be text, token ids, or a list of either", "prompt")
        if len(prompts) > MAX_PROMPTS or len(prompts) * self.n > MAX_CHOICES:
            limits = f"{MAX_PROMPTS} prompts and {MAX_CHOICES} choices"
            raise APIError(400, f"a request may have at most {limits}", "prompt")
        return prompts

    def formatter(self, response_id: str, tokenizer: Tokenizer | None) -> "_CompletionFormatter":
        return _CompletionFormatter(self, response_id, tokenizer)


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]


class ChoicesFormatter:
    """`Formatter` for completions and chats. Each prompt's choices follow the previous prompt's."""

    def __init__(
        self, request: ChoicesRequest, response_id: str, tokenizer: Tokenizer | None, kind: str
    ) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._head: Json = {
            "id": response_id,
            "object": kind,
            "created": int(time.time()),
            "model": request.model,
        }
        self._prefills: dict[int, Prefill] = {}
        self._streamed_tokens = 0

    def start(self, prompt_index: int, prefill: Prefill) -> bytes:
        self._prefills[prompt_index] = prefill
        return b""

    def chunk(self, prompt_index: int, delta: Delta) -> bytes:
        if not self._request.stream:
            return b""
        self._streamed_tokens += len(delta.token_ids)
        return self._chunk({"choices": [self._choice(prompt_index, delta)]})

    def end(self, results: list[Result]) -> bytes:
        if not self._request.stream_options.include_usage:
            return _DONE
        usage = self._usage(self._streamed_tokens)
        return _event(self._head | {"choices": [], "usage": usage}) + _DONE

    def whole(self, results: list[Result]) -> bytes:
        return to_json(self._head | self.body(results) | transfer_fields(results[0]))

    def truncated(self, results: list[Result]) -> Json:
        request = self._request.model_copy(update={"stream": False})
        formatter = request.formatter(self._head["id"], self._tokenizer)
        for prompt_index, prefill in self._prefills.items():
            formatter.start(prompt_index, prefill)
        return formatter.body(results)

    def body(self, results: list[Result]) -> Json:
        choices = [
            self._choice(prompt_index, output)
            for prompt_index, result in enumerate(results)
            for output in result.outputs
        ]
        tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
        return {"choices": choices, "usage": self._usage(tokens)}

    def _chunk(self, fields: Json) -> bytes:
        options = self._request.stream_options
        if options.continuous_usage_stats:
            fields["usage"] = self._usage(self._streamed_tokens)
        elif options.include_usage:
            fields["usage"] = None
        return _event(self._head | fields)

    def _choice(self, prompt_index: int, part: Output | Delta) -> Json:
        index = prompt_index * self._request.n + part.index
        choice: Json = {"index": index, "logprobs": None, "finish_reason": part.finish_reason}
        return choice | {"token_ids": part.token_ids} if self._request.return_token_ids else choice

    def _usage(self, completion_tokens: int) -> Json:
        prefills = list(self._prefills.values())  # `start` can add one from a thread.
        prompt_tokens = sum(len(prefill.token_ids) for prefill in prefills)
        cached_tokens = sum(prefill.cached_tokens for prefill in prefills)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def _prompt_logprobs(self, prefill: Prefill) -> Json:
        """Return the field in vLLM's form. A token has a rank if it is among the alternatives."""
        if (count := self._request.prompt_logprobs) is None:
            return {}
        entries: list[Json | None] = [None]
        for token, logprob, top in _prompt_token_logprobs(prefill, count):
            ranks = {other: rank for rank, other in enumerate(top, 1)}
            entry = {
                str(each): {
                    "logprob": value,
                    "rank": ranks.get(each),
                    "decoded_token": self._token_name(each),
                }
                for each, value in ({token: logprob} | top).items()
            }
            entries.append(entry)
        return {"prompt_logprobs": entries}

    def _token_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _token_name(self, token: int) -> str:
        """Return a token's text. One with a partial character is spelt as OpenAI spells it."""
        try:
            return self._token_bytes(token).decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._token_bytes(token))


class _CompletionFormatter(ChoicesFormatter):
    _request: CompletionRequest

    def __init__(
        self, request: CompletionRequest, response_id: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(request, response_id, tokenizer, "text_completion")
        self._offsets: dict[int, _TextOffsets] = {}

        self._echoes: dict[int, Json] = {}
        """For each prompt, what its choices begin with."""

    def start(self, prompt_index: int, prefill: Prefill) -> bytes:
        super().start(prompt_index, prefill)
        self._echoes[prompt_index] = self._echo(prompt_index, prefill)
        return b""

    def _choice(self, prompt_index: int, part: Output | Delta) -> Json:
        choice: Json = super()._choice(prompt_index, part) | {"text": part.text}
        echo = self._echoes[prompt_index]
        if is_first := choice["index"] not in self._offsets:
            self._offsets[choice["index"]] = _TextOffsets(len(echo["text"]))
        if self._request.logprobs is not None:
            offsets = self._offsets[choice["index"]]
            for scored in token_logprobs(part):
                offsets.add(scored, self._bytes_in_text(scored.token))
            is_last = isinstance(part, Output) or part.finish_reason is not None
            choice["logprobs"] = self._logprobs(list(offsets.locate(part.text, is_last=is_last)))
        if not is_first:
            return choice
        joined = {"text": echo["text"] + part.text}
        if before := echo.get("logprobs"):
            joined["logprobs"] = {name: before[name] + choice["logprobs"][name] for name in before}
        return choice | echo | joined

    def _echo(self, prompt_index: int, prefill: Prefill) -> Json:
        echo = {"text": ""} | self._prompt_logprobs(prefill)
        if not self._request.echo:
            return echo
        prompt, token_ids = self._request.prompts()[prompt_index], prefill.token_ids.tolist()
        if isinstance(prompt, str):
            echo["text"] = prompt
        elif self._tokenizer:
            echo["text"] = self._tokenizer.decode(token_ids)
        if (count := self._request.logprobs) is not None:
            offsets = _TextOffsets()
            pieces = {token: self._bytes_in_text(token) for token in set(token_ids)}
            for token, piece in pieces.items():
                # A client's text can spell a special token, which decoded text never does.
                if not piece and self._token_name(token) in echo["text"]:
                    pieces[token] = self._token_bytes(token)
            for scored in (
                TokenLogprob(token_ids[0], 0.0, {}),
                *_prompt_token_logprobs(prefill, count),
            ):
                offsets.add(scored, pieces[scored.token])
            logprobs = self._logprobs(list(offsets.locate(echo["text"], is_last=True)))
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
            echo["logprobs"] = logprobs
        return echo

    def _logprobs(self, located: list[tuple[TokenLogprob, int]]) -> Json:
        return {
            "tokens": [self._token_name(scored.token) for scored, _ in located],
            "token_logprobs": [scored.logprob for scored, _ in located],
            "top_logprobs": [self._by_name(scored) for scored, _ in located],
            "text_offset": [offset for _, offset in located],
        }

    def _by_name(self, scored: TokenLogprob) -> dict[str, float]:
        """Key log-probabilities by token. Of tokens spelt alike, all but the best go by id."""
        entries: dict[str, float] = {}
        logprobs = scored.top | {scored.token: scored.logprob}
        for token in sorted(logprobs, key=logprobs.__getitem__, reverse=True):
            name = self._token_name(token)
            entries[f"token_id:{token}" if name in entries else name] = logprobs[token]
        return entries

    def _bytes_in_text(self, token: int) -> bytes:
        """Return a token's bytes, or none for a special token, which has a name but no text."""
        piece = self._token_bytes(token)
        is_special = piece.strip() and self._tokenizer and not self._tokenizer.decode([token])
        return b"" if is_special else piece


class _TextOffsets:
    """Finds where each token of a choice begins in the choice's text.

    Adding up the tokens' lengths would be wrong: the text can lack a leading space or a stop
    string, and tokenizers differ in how many replacement characters they give for invalid bytes.
    """

    _INVALID = "\N{REPLACEMENT CHARACTER}"

    def __init__(self, start: int = 0) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._start, self._text, self._position = start, "", 0
        self._tokens: deque[tuple[TokenLogprob, str, str]] = deque()
        """Each token yet to be found, a replacement for any unfinished character before it, and its
        own characters."""

    def add(self, scored: TokenLogprob, piece: bytes) -> None:
        starts_character = bool(piece) and piece[0] & 0xC0 != 0x80
        cut_short = self._decoder.decode(b"", final=True) if starts_character else ""
        self._tokens.append((scored, cut_short, self._decoder.decode(piece)))

    def locate(self, new_text: str, *, is_last: bool) -> Iterator[tuple[TokenLogprob, int]]:
        """Yield the tokens whose text has come, with their offsets. A stream's text can lag."""
        self._text += new_text
        text = self._text
        while self._tokens:
            scored, cut_short, characters = self._tokens[0]
            position, offset = self._position, None
            for index, character in enumerate(cut_short + characters):
                while character != self._INVALID and text.startswith(self._INVALID, position):
                    position += 1
                if position == len(text) and not is_last:
                    return
                if text.startswith(character, position):
                    if offset is None and index >= len(cut_short):
                        offset = position
                    position += 1
            self._tokens.popleft()
            self._position = position
            yield scored, self._start + (position if offset is None else offset)


def _event(data: object) -> bytes:
    return b"data: %s\n\n" % to_json(data)


def token_logprobs(part: Output | Delta) -> Iterator[TokenLogprob]:
    tops = part.top_logprobs or [{}] * len(part.token_ids)
    return map(_finite, part.token_ids, part.logprobs or (), tops)


def _prompt_token_logprobs(prefill: Prefill, alternatives: int) -> Iterator[TokenLogprob]:
    """Yield the prompt's tokens after the first."""
    rows = zip(prefill.token_ids.tolist(), prefill.logprobs, prefill.top_logprobs, strict=True)
    for token, logprob, top in rows:
        if logprob is not None:
            yield _finite(token, logprob, dict(islice(top.items(), alternatives)))


def _finite(token: int, logprob: float, top: dict[int, float]) -> TokenLogprob:
    finite = {other: max(value, _LEAST_LOGPROB) for other, value in top.items()}
    return TokenLogprob(token, max(logprob, _LEAST_LOGPROB), finite)
