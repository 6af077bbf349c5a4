"""What a caller gets back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length"]


class _Text:
    """A field that may be set to a function of the tokens, to be called when it is first read."""

    def __get__(self, output: "Output | None", owner: type) -> str:
        if output is None:
            return ""
        text = vars(output)["text"]
        if not isinstance(text, str):
            text = text(output.token_ids)
            if output.finish_reason is not None:
                vars(output)["text"] = text
        return str(text)

    def __set__(self, output: "Output", text: str | Callable[[list[int]], str]) -> None:
        vars(output)["text"] = text


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model asks for."""

    name: str
    arguments: dict[str, Any]


@dataclass(kw_only=True)
class Output:
    """One sample or beam."""

    index: int
    """Its place among the result's outputs."""

    token_ids: list[int] = field(default_factory=list)
    """The new tokens, a final EOS or the end of a stop string included."""

    logprobs: list[float] | None = None
    """One for each token, if they were asked for. Beams always have them."""

    top_logprobs: list[dict[int, float]] | None = None
    """For each token, the likeliest alternatives by id, best first."""

    score: float | None = None
    """A beam's sum of log-probabilities, under the length penalty."""

    entry: int | None = None
    """The index in the trie of the entry that a beam completed."""

    finish_reason: FinishReason | None = None
    """"stop" after an EOS, a stop string or an entry of a trie, and "length" at `max_tokens` or
    the end of the context. It is `None` in the result of an `OutputTruncatedError`."""

    text: _Text = _Text()
    """The new text, decoded on first use. It is empty if there is no tokenizer."""

    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The parts of the answer to a `Chat` that are not in `text`."""

    def __getstate__(self) -> dict[str, object]:
        """Pickle the text, and not the tokenizer."""
        return vars(self) | {"text": self.text}


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The answer to a request."""

    outputs: list[Output]
    """Beams best first, and samples in the order of their index."""

    prompt_tokens: int

    cached_tokens: int
    """The prompt's tokens that were not computed for this request."""

    queued_s: float = field(default=0.0, compare=False)
    """How long it waited for its first step."""

    prompt_logprobs: list[float | None] | None = None
    """If asked for, one for each token of the prompt. The first is `None`."""

    prompt_top_logprobs: list[dict[int, float]] | None = None
    """For each token of the prompt, the likeliest alternatives. The first has none."""

    model_id: str | None = field(default=None, compare=False)
    """The weights that the engine had when the answer ended."""

    earlier_model_ids: tuple[str | None, ...] = field(default=(), compare=False)
    """The weights that it had begun under before those, oldest first, if updates came midway."""

    adapter_id: str | None = field(default=None, compare=False)
    """The digest of its adapter, as in `engine.adapters.keys`. A name may be loaded again."""

    kv_transfer_params: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """From a prefill engine, what a decode engine needs to fetch the prompt's blocks."""

    kv_transfer_error: str | None = field(default=None, compare=False)
    """From a decode engine, why it has computed what it was to fetch."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    """How likely a continuation is after a context."""

    token_ids: list[int]
    """The tokens that were scored."""

    logprobs: list[float]
    """One for each token, from the model's own distribution."""

    total: float
    """Their sum."""

    is_greedy: bool
    """Whether each token is the likeliest, so that greedy decoding would give exactly these."""

    context_tokens: int

    cached_tokens: int = field(compare=False)
    """The context's tokens that were not computed for this call."""

    model_id: str | None = field(compare=False)
    """The weights that the engine had when the call ended."""

    earlier_model_ids: tuple[str | None, ...] = field(default=(), compare=False)
    adapter_id: str | None = field(default=None, compare=False)
    """As in a `Result`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """A token that one output gained. A beam's only delta is the whole of it."""

    index: int
    token_ids: list[int]

    text: str
    """Whole characters, and no part of a stop string. So it can lag behind `token_ids`."""

    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None

    finish_reason: FinishReason | None
    """Set in the output's last delta."""

    model_id: str | None
    """The weights that chose these tokens."""

    reasoning: str = ""
    """More of the reasoning, in the answer to a `Chat`."""

    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that are complete with these tokens. A call comes whole."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineStats:
    """Counters since the engine was made, and its queues now."""

    steps: int
    """Forward passes that were committed."""

    computed_tokens: int
    """The tokens in them."""

    preemptions: int

    suspensions: int = 0
    """The preemptions that moved a request to the host tier, and so cost no compute."""

    draft_tokens: int = 0
    accepted_tokens: int = 0
    """The draft tokens that steps have tried, and those of them that were right."""

    recomputed_tokens: int = 0
    """The tokens that were computed again, because the cache had evicted them."""

    waiting: int
    """Requests that have yet to start, or were preempted. Held turns are among them."""

    running: int

    conversations_running: int = 0
    """The running requests that continue an earlier one, or that name a conversation."""

    conversations_held: int = 0
    """The turns that are held back until the cache has room for their histories."""
