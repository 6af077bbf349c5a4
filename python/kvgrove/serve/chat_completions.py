"""OpenAI's chat completions, with vLLM's additions."""

from collections import Counter
from typing import Annotated, Literal

from pydantic import Field
from pydantic_core import to_json

from kvgrove.images import ImageDetail
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.outputs import Delta, Output
from kvgrove.params import Chat
from kvgrove.serve.completions import (
    AlternativeCount,
    ChoicesFormatter,
    ChoicesRequest,
    token_logprobs,
)
from kvgrove.serve.protocol import (
    MAX_TOOLS,
    Count,
    Fields,
    Function,
    Json,
    effort_variables,
    new_id,
)
from kvgrove.serve.service import APIError, Prefill, Prompt


class _Text(Fields):
    type: Literal["text"]
    text: str


class _ImageUrl(Fields):
    url: str = Field(repr=False)
    detail: ImageDetail = Field("auto", exclude=True)


class _Image(Fields):
    type: Literal["image_url"]
    image_url: _ImageUrl


_Part = Annotated[_Text | _Image, Field(discriminator="type")]


class _CalledFunction(Fields):
    ignored = {"parsed_arguments"}

    name: str
    arguments: str


class _Call(Fields):
    ignored = {"index"}

    id: str
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(Fields):
    ignored = {"parsed"}
    neutral = {"annotations": [[]]}

    role: str
    content: str | Annotated[list[_Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[_Call], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def for_template(self, tool_names: dict[str, str]) -> Json:
        """`tool_names` has the earlier calls' names by their ids, and gains this message's."""
        message = self.model_dump(exclude_defaults=True, exclude={"reasoning_content"})
        message["role"] = "system" if self.role == "developer" else self.role
        if self.content is not None or self.role == "assistant":
            message["content"] = message.get("content") or ""
        if self.reasoning_content and not self.reasoning:
            message["reasoning"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = [call.model_dump() for call in self.tool_calls]
            tool_names |= {call.id: call.function.name for call in self.tool_calls}
        if self.tool_call_id in tool_names:
            message.setdefault("name", tool_names[self.tool_call_id])
        return message


class _Tool(Fields):
    type: Literal["function"]
    function: Function


class ChatRequest(ChoicesRequest):
    id_prefix = "chatcmpl-"

    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: AlternativeCount = 0

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise APIError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def sampling_options(self) -> Json:
        limit = {"max_tokens": self.max_completion_tokens} if self.max_completion_tokens else {}
        return super().sampling_options() | limit

    def prompts(self) -> list[Prompt]:
        if self.add_generation_prompt == self.continue_final_message:
            text = "add_generation_prompt must be the opposite of continue_final_message"
            raise APIError(400, text, "add_generation_prompt")
        choice, tool_names = self.tool_choice, dict[str, str]()
        chat = Chat(
            [message.for_template(tool_names) for message in self.messages],
            tools=[tool.function.for_template() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else {"name": choice.function.name},
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=self.continue_final_message,
            template_kwargs=effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
        )
        return [chat]

    def formatter(self, response_id: str, tokenizer: Tokenizer | None) -> "_ChatFormatter":
        return _ChatFormatter(self, response_id, tokenizer)


class _ChatFormatter(ChoicesFormatter):
    def __init__(self, request: ChatRequest, response_id: str, tokenizer: Tokenizer | None) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(request, response_id, tokenizer, kind)
        self._num_calls: Counter[int] = Counter()
        """For each choice that has begun, its calls so far."""

    def start(self, prompt_index: int, prefill: Prefill) -> bytes:
        super().start(prompt_index, prefill)
        scores = self._prompt_logprobs(prefill)
        if not self._request.stream:
            self._head |= scores
        elif scores:
            return self._chunk({"choices": []} | scores)
        return b""

    def _choice(self, prompt_index: int, part: Output | Delta) -> Json:
        choice, is_streamed = super()._choice(prompt_index, part), self._request.stream
        message: Json = {"content": part.text}
        if part.index not in self._num_calls:
            message["role"] = "assistant"
        if part.reasoning:
            message["reasoning"] = part.reasoning
        calls = [
            {
                "id": new_id("call_"),
                "type": "function",
                "function": {"name": call.name, "arguments": to_json(call.arguments).decode()},
            }
            | ({"index": index} if is_streamed else {})
            for index, call in enumerate(part.tool_calls, self._num_calls[part.index])
        ]
        self._num_calls[part.index] += len(calls)
        if calls:
            message |= {"content": part.text or None, "tool_calls": calls}
        if self._num_calls[part.index] and part.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if self._request.alternatives is not None:
            choice["logprobs"] = self._logprobs(part)
        return choice | {"delta" if is_streamed else "message": message}

    def _logprobs(self, part: Output | Delta) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = list(self._token_bytes(token)) or None
            return {"token": self._token_name(token), "logprob": logprob, "bytes": piece}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
            for token, logprob, top in token_logprobs(part)
        ]
        return {"content": content}
