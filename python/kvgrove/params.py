"""The options of a request: how to sample or to search, and a chat as its prompt."""

import inspect
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, field, is_dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove import checks
from kvgrove._native import MAX_WIDTH, Trie
from kvgrove.cache.inputs import Integers, for_native, require_dense
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError
from kvgrove.grammar import Grammar
from kvgrove.images import Image, image_parts, is_image_part, read_images, without_images

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class CompiledGrammar(NamedTuple):
    """A request's grammar, for its engine's tokenizer."""

    matcher: "LLMatcher"
    """At the start of an answer. Only its copies consume tokens."""

    vocabulary: "LLTokenizer"
    stop_token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """Draw each token from the model's distribution.

    `logits_processors` and the grammar apply first. Then come the bias, the penalties, the
    temperature, `top_k`, `top_p` and `min_p`, as in transformers. A `Sampling` means what it says:
    of the model's generation config it takes only the EOS ids. `engine.default_sampling` has the
    rest.
    """

    max_tokens: int | None = None
    """The most new tokens. The model's context and the pool's size limit them too."""

    min_tokens: int = 0
    """No EOS or stop token is drawn before the answer has so many tokens."""

    temperature: float = 1.0
    """0 is greedy."""

    top_k: int | None = None
    """Keep only so many of the likeliest tokens. `None` and 0 keep all."""

    top_p: float = 1.0
    """Keep the fewest likeliest tokens that have this much probability together."""

    min_p: float = 0.0
    """Keep the tokens that are at least this share as likely as the likeliest."""

    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    """What is added to these tokens' logits, from -100 to 100."""

    suppress_tokens: Collection[int] = ()
    """Tokens that are never drawn."""

    repetition_penalty: float = 1.0
    """Divides the positive logits of the prompt's and the answer's tokens, and multiplies their
    negative ones. From 0.01 to 100."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """What a token of the answer loses: once, and for each time that it is there. From -2 to 2."""

    seed: int | None = None
    """Fixes the draws, whatever else is in the batch and however often the request is preempted."""

    n: int = 1
    """The number of samples. They share the prompt, which is computed once."""

    stop: str | Collection[str] = ()
    """Text that ends an answer. The result's text stops before it. It may name special tokens."""

    stop_token_ids: Collection[int] = ()
    """Tokens that end an answer as an EOS does, even with `ignore_eos`."""

    eos_token_ids: int | Collection[int] | None = None
    """Tokens that end an answer, in place of the model's own."""

    ignore_eos: bool = False

    grammar: Grammar | None = None
    """What the answer must match. An EOS or a stop token is drawn only where it is complete."""

    logits_processors: Collection[Callable[[list[int], torch.Tensor], torch.Tensor]] = field(
        default=(), hash=False
    )
    """Functions `f(token_ids, logits) -> logits`, called in order in the runner's thread. Each gets
    a sample's answer so far, and a float32 vector that it may change in place."""

    logprobs: int | None = None
    """Report each token's log-probability, and those of so many likeliest alternatives."""

    prompt_logprobs: int | bool | None = None
    """The same for the prompt's tokens after the first. `True` is 0: no alternatives."""

    logprobs_mode: Literal["raw", "sampled"] = "raw"
    """Whether `logprobs` are the model's own, or those of the distribution that was drawn from."""

    def __post_init__(self) -> None:
        if isinstance(self.prompt_logprobs, bool):
            checks.set_fields(self, prompt_logprobs=0 if self.prompt_logprobs else None)
        for name, low in ("max_tokens", 1), ("top_k", 0), ("logprobs", 0), ("prompt_logprobs", 0):
            if (value := getattr(self, name)) is not None:
                checks.set_fields(self, **{name: checks.integer(name, value, low)})
        if self.seed is not None:
            checks.set_fields(self, seed=checks.integer("seed", self.seed, -(2**63), 2**64 - 1))
        if self.eos_token_ids is not None:
            checks.set_fields(
                self, eos_token_ids=checks.integers("eos_token_ids", self.eos_token_ids)
            )
        for name in "suppress_tokens", "stop_token_ids":
            tokens = getattr(self, name)
            checks.set_fields(
                self, **{name: () if tokens is None else checks.integers(name, tokens)}
            )
        checks.set_fields(
            self,
            min_tokens=checks.integer("min_tokens", self.min_tokens),
            temperature=checks.real("temperature", self.temperature, 0),
            top_p=checks.positive("top_p", self.top_p, 1),
            min_p=checks.real("min_p", self.min_p, 0, 1),
            logit_bias=None if self.logit_bias is None else _biases(self.logit_bias),
            repetition_penalty=checks.real(
                "repetition_penalty", self.repetition_penalty, 0.01, 100
            ),
            presence_penalty=checks.real("presence_penalty", self.presence_penalty, -2, 2),
            frequency_penalty=checks.real("frequency_penalty", self.frequency_penalty, -2, 2),
            n=checks.integer("n", self.n, 1, MAX_WIDTH),
            stop=_stop_strings(self.stop),
        )
        checks.instance("ignore_eos", self.ignore_eos, bool)
        checks.choice("logprobs_mode", self.logprobs_mode, "raw", "sampled")
        given = () if self.logits_processors is None else self.logits_processors
        checks.set_fields(self, logits_processors=checks.items("logits_processors", given))
        if not all(map(callable, self.logits_processors)):
            raise ArgumentTypeError("each of logits_processors must be a function")
        if self.grammar is not None:
            checks.instance("grammar", self.grammar, Grammar)


def _biases(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise ArgumentTypeError(f"logit_bias must be a dict, not {type(biases).__name__}")
    checked = {}
    for key, bias in biases.items():
        token = checks.integer("each token of logit_bias", key, 0, checks.MAX_TOKEN)
        checked[token] = checks.real("each value of logit_bias", bias, -100, 100)
    return checked


def _stop_strings(stop: Any) -> tuple[str, ...]:
    if stop is None:
        return ()
    is_many = isinstance(stop, Iterable) and not isinstance(stop, str)
    items = checks.items("stop", stop) if is_many else [stop]
    strings = tuple(checks.instance("each stop string", item, str) for item in items)
    if "" in strings:
        raise InvalidArgumentError("a stop string is empty")
    try:
        "".join(strings).encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError("a stop string has a lone surrogate") from None
    return strings


class TokenTrie:
    """The only sequences that a beam search may return. Any number of searches can share one.

    `sequences` is a `[entries, tokens]` array or tensor, or a list of sequences of any lengths. An
    entry is named by its index there. Of equal entries, results name the first not excluded.
    """

    __slots__ = ("native",)

    def __init__(self, sequences: Iterable[Integers] | NDArray[Any] | torch.Tensor) -> None:
        tokens: Integers
        checks.bounded("the trie", sequences)
        if isinstance(sequences, np.ndarray | torch.Tensor):
            if sequences.ndim != 2 and sequences.shape != (0,):
                shape = tuple(sequences.shape)
                raise InvalidArgumentError(f"sequences must be [entries, tokens], not {shape}")
            if isinstance(sequences, torch.Tensor):
                require_dense("sequences", sequences)
            tokens, lengths = sequences.reshape(-1), np.full(len(sequences), sequences.shape[-1])
        else:
            try:
                rows = list(sequences)
                lengths = np.array(list(map(len, rows)))
                checks.length("the trie", int(lengths.sum()))
                tokens = list(chain.from_iterable(rows))
            except TypeError as error:
                raise ArgumentTypeError("a trie takes a list of sequences of token ids") from error
        self.native = Trie(for_native("token ids", tokens), for_native("lengths", lengths))

    def __len__(self) -> int:
        """The number of entries."""
        return self.native.entries

    def __repr__(self) -> str:
        return f"<TokenTrie of {len(self)} entries>"

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self.native.nbytes

    @property
    def max_token_id(self) -> int:
        """The largest token id in any entry."""
        return self.native.max_token

    @property
    def max_length(self) -> int:
        """The number of tokens in the longest entry."""
        return self.native.max_length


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

    grammar: Grammar | None = None
    """What each result must match. An EOS ends a beam only where it is complete."""

    stop: str | Collection[str] = ()
    """Text that ends a beam as an EOS does. The result's text stops before it."""

    eos_token_ids: int | Collection[int] | None = None
    """Tokens that end a result, in place of the model's own."""

    ignore_eos: bool = False
    """Whether no token ends a result."""

    def __post_init__(self) -> None:
        width = checks.integer("width", self.width, 1, MAX_WIDTH)
        penalty = checks.real("length_penalty", self.length_penalty, -16, 16)
        exclude = () if self.exclude is None else checks.integers("exclude", self.exclude)
        checks.set_fields(self, width=width, length_penalty=penalty, exclude=exclude)
        checks.set_fields(self, stop=_stop_strings(self.stop))
        if self.max_tokens is not None:
            checks.set_fields(self, max_tokens=checks.integer("max_tokens", self.max_tokens, 1))
        if self.num_return is not None:
            checks.set_fields(
                self, num_return=checks.integer("num_return", self.num_return, 1, width)
            )
        if self.eos_token_ids is not None:
            checks.set_fields(
                self, eos_token_ids=checks.integers("eos_token_ids", self.eos_token_ids)
            )
        checks.choice("early_stopping", self.early_stopping, True, False, "never")
        checks.instance("ignore_eos", self.ignore_eos, bool)
        if self.grammar is not None:
            checks.instance("grammar", self.grammar, Grammar)
            if self.allowed is not None:
                raise InvalidArgumentError("grammar does not go with `allowed`: give only one")
        if self.allowed is not None:
            entries = len(checks.instance("allowed", self.allowed, TokenTrie))
            if self.stop:
                raise InvalidArgumentError("stop does not go with `allowed`: entries end the beams")
            if exclude and exclude[-1] >= entries:
                raise InvalidArgumentError(
                    f"exclude names entry {exclude[-1]}, but the trie has {entries} entries"
                )
        elif exclude:
            raise InvalidArgumentError("exclude names entries of a trie, but `allowed` gives none")


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation, as a prompt. Its answer is split into reasoning, text and tool calls.

    It keeps a copy of its arguments, in the form that chat templates take.
    """

    messages: Sequence[Mapping[str, Any]]
    """An assistant's message may have the `reasoning` and the `tool_calls` of an earlier output.
    Content may be a list of parts, with images such as `{"type": "image", "image": picture}`."""

    _: KW_ONLY

    tools: Sequence[Any] = ()
    """Each is a dict in OpenAI's form, or a function with type hints and a docstring."""

    tool_choice: str | Mapping[str, Any] | None = "auto"
    """One of "auto", "none" and "required", or a tool's name, alone or in OpenAI's form."""

    parallel_tool_calls: bool = True
    """Whether an answer may have more than one call."""

    continue_final_message: bool = False
    """Whether the answer goes on with the last message, and does not begin a new one."""

    template_kwargs: Mapping[str, Any] | None = None
    """Variables for the chat template, such as `enable_thinking`."""

    processor_kwargs: Mapping[str, Any] | None = None
    """Arguments for the processor of its images, such as `size`."""

    def __post_init__(self) -> None:
        for name in "parallel_tool_calls", "continue_final_message":
            checks.instance(name, getattr(self, name), bool)
        messages = _as_json("messages", without_images(self.messages))
        for message in messages if isinstance(messages, list) else ():
            if isinstance(message, dict) and message.get("role") == "assistant":
                message["content"] = "" if message.get("content") is None else message["content"]
        check_messages(messages)
        tools = () if self.tools is None else checks.items("tools", self.tools)
        for name in "template_kwargs", "processor_kwargs":
            checks.set_fields(self, **{name: checked_kwargs(name, getattr(self, name))})
        images = read_images(list(image_parts(self.messages)))
        for part, image in zip(image_parts(messages), images, strict=True):
            part["image"] = image
        checks.set_fields(
            self,
            messages=[_checked_message(index, message) for index, message in enumerate(messages)],
            tools=[_checked_tool(index, tool) for index, tool in enumerate(tools)],
        )
        names = [tool["function"]["name"] for tool in self.tools]
        if len(set(names)) < len(names):
            raise InvalidArgumentError("two tools have the same name")
        checks.set_fields(self, tool_choice=_checked_tool_choice(self.tool_choice, names))

    @property
    def images(self) -> list[Image]:
        """Those of all its messages, in order."""
        return [part["image"] for part in image_parts(self.messages)]

    @property
    def may_call(self) -> bool:
        """Whether the answer may have tool calls."""
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def must_call(self) -> bool:
        """Whether the answer must be tool calls."""
        return self.tool_choice not in ("auto", "none")

    @property
    def has_strict_tools(self) -> bool:
        """Whether the answer may call a tool whose arguments must follow its schema."""
        return self.may_call and any(tool["function"].get("strict") for tool in self.tools)

    @property
    def named_tool(self) -> str | None:
        """The tool that the answer must call, if `tool_choice` names one."""
        choice = self.tool_choice
        return choice["function"]["name"] if isinstance(choice, Mapping) else None

    @property
    def continued_text(self) -> str:
        """The text that the answer continues."""
        return "".join(message_texts(self.messages[-1])) if self.continue_final_message else ""


def checked_kwargs(name: str, given: object) -> dict[str, Any]:
    return checks.instance(name, _as_json(name, {} if given is None else given), dict)


def _as_json(name: str, value: object) -> Any:
    """Return a copy made only of JSON's types. Dataclasses and pydantic models become dicts."""

    def plain(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        return asdict(item) if is_dataclass(type(item)) else item.model_dump()

    try:
        return json.loads(json.dumps(value, default=plain))
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        reason = f"a {type(error.obj).__name__}" if isinstance(error, AttributeError) else error
        raise ArgumentTypeError(f"{name} must hold only what JSON can: {reason}") from None


def _in_openai_form(name: str, value: object) -> dict[str, Any]:
    """Return a tool or a call in OpenAI's form, in which its fields are under "function"."""
    outer = checks.instance(name, value, dict)
    checks.choice(f"the type of {name}", outer.get("type", "function"), "function")
    if "function" not in outer:
        inner = {key: outer.pop(key) for key in list(outer) if key not in ("type", "id")}
        outer = {"type": "function", **outer, "function": inner}
    inner = checks.instance(f"the function of {name}", outer["function"], dict)
    if not checks.instance(f"the name of {name}", inner.get("name"), str):
        raise InvalidArgumentError(f"the name of {name} is empty")
    return outer


def _checked_tool(index: int, tool: object) -> dict[str, Any]:
    if inspect.isroutine(tool):
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            tool = get_json_schema(tool)
        except Exception as error:
            raise InvalidArgumentError(f"tool {index} has no schema: {error}") from error
    tool = _in_openai_form(f"tool {index}", _as_json("tools", tool))
    if not re.fullmatch(r"[\w.:/-]+", name := tool["function"]["name"]):
        raise InvalidArgumentError(
            f"a tool's name has only letters, digits and _.:/-, not {name!r}"
        )
    if (parameters := tool["function"].get("parameters")) is not None:
        checks.instance(f"the parameters of {name}", parameters, dict)
    if (strict := tool["function"].get("strict")) is not None:
        checks.instance(f"`strict` of {name}", strict, bool)
    return tool


def _checked_tool_choice(choice: object, names: list[str]) -> str | dict[str, Any]:
    if choice is None or choice in ("auto", "none") or (choice == "required" and names):
        return str(choice or "auto")
    if not names:
        raise InvalidArgumentError("tool_choice asks for a call, but there are no tools")
    given = {"name": choice} if isinstance(choice, str) else _as_json("tool_choice", choice)
    named = _in_openai_form("tool_choice", given)
    if (name := named["function"]["name"]) not in names:
        raise InvalidArgumentError(f"tool_choice names {name!r}, which is not one of the tools")
    return named


def _checked_message(index: int, message: dict[str, Any]) -> dict[str, Any]:
    """Leave out empty fields, since templates test for keys, and give calls dicts as arguments."""
    calls = []
    for call in checks.items(f"the calls of message {index}", message.get("tool_calls") or ()):
        calls.append(call := _in_openai_form(f"a call of message {index}", call))
        arguments = call["function"].get("arguments") or {}
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise InvalidArgumentError(f"the arguments in message {index} must be a JSON object")
        call["function"]["arguments"] = arguments
    message = message | {"tool_calls": calls}
    fields = {key: value for key, value in message.items() if value not in (None, "", [])}
    return fields | {"role": message["role"], "content": fields.get("content", "")}


def message_texts(message: Mapping[str, Any]) -> list[str]:
    """Return a message's text, or that of each of its parts but the images."""
    if isinstance(content := message.get("content") or "", str):
        return [content]
    return [part["text"] for part in content if not is_image_part(part)]


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


def check_messages(messages: object) -> None:
    """Refuse what a template would skip, or write into the prompt as a Python value."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes):
        raise ArgumentTypeError(f"messages must be a list, not {type(messages).__name__}")
    if not messages:
        raise InvalidArgumentError("a conversation needs at least one message")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise ArgumentTypeError(f"message {index} must be a dict, not {type(message).__name__}")
        only_calls_tools = message.get("tool_calls") and message.get("content") is None
        for key in ("role",) if only_calls_tools else ("role", "content"):
            if key not in message:
                raise InvalidArgumentError(f"message {index} has no {key!r}")
            if key == "content" and isinstance(parts := message[key], list | tuple) and parts:
                if not all(_is_text_part(part) or is_image_part(part) for part in parts):
                    raise InvalidArgumentError(
                        f'each part of message {index} must be {{"type": "text", "text": a str}}'
                        " or an image"
                    )
            elif not isinstance(message[key], str):
                found = type(message[key]).__name__
                raise ArgumentTypeError(f"the {key} of message {index} must be a str, not {found}")
