"""Makes a request of a caller's arguments, or raises an error that harms nobody else."""

import asyncio
import hashlib
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any, TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from kvgrove import checks
from kvgrove.cache.inputs import Integers, Media, token_array
from kvgrove.cache.retention import Retention
from kvgrove.config import SchedulerConfig
from kvgrove.detokenizer import AnswerFormat, AnswerParser
from kvgrove.errors import (
    ArgumentTypeError,
    InvalidArgumentError,
    KVGroveError,
    RequestTooLargeError,
)
from kvgrove.images import PromptImages, image_parts
from kvgrove.layers import Recurrent, checked_layers, window_of
from kvgrove.models.continuations import TAIL_CHARS, encode_apart, encode_context, encode_pairs
from kvgrove.models.generation_config import GenerationConfig
from kvgrove.models.hf import TransformersModel
from kvgrove.models.image_support import ImageSupport
from kvgrove.models.protocol import Model
from kvgrove.models.rewrite_point import RewritePointFinder
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.outputs import Output
from kvgrove.params import BeamSearch, Chat, Sampling
from kvgrove.request import Continuation, Request
from kvgrove.sampling.grammar import GrammarCompiler
from kvgrove.utils import RunInThread, running_loop

T = TypeVar("T")

Prompt: TypeAlias = str | Integers | Sequence[Mapping[str, Any]] | Chat

_INLINE_CHARS = 8192
"""Longer text is tokenised in a thread, where it holds up no stream."""

_MAX_THREADS = 2
"""How many such texts are tokenised at once. Each takes many times its size in memory."""

_MAX_CHARS_PER_TOKEN = 32
_MIN_TEXT_LIMIT_CHARS = 1 << 20
"""Text that is longer than this, and far longer than the context, is not worth tokenising."""

_MAX_CONTINUATIONS = 1 << 16


class InputProcessor:
    """Checks requests against one model. `run` calls a function in the runner's thread."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | None,
        defaults: GenerationConfig,
        config: SchedulerConfig,
        clock: Callable[[], float],
        run: RunInThread,
    ) -> None:
        self._model = model
        self._max_step_tokens = config.max_step_tokens
        self._run = run
        self._clock = clock
        self._defaults = defaults
        self._tokenizer = tokenizer
        self._vocab_size: int | None = getattr(model, "vocab_size", None)
        self.max_context: int | None = getattr(model, "max_context", None)
        self._limit = getattr(model, "context_limit_reason", "the model's context length")
        if config.max_model_len is not None:
            if config.max_model_len > (self.max_context or math.inf):
                raise InvalidArgumentError(
                    f"max_model_len is {config.max_model_len}, but {self._limit} is "
                    f"{self.max_context}"
                )
            self.max_context, self._limit = config.max_model_len, "max_model_len"
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)
        self._grammars = GrammarCompiler(tokenizer, self._vocab_size)
        self._compiling: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()
        """Permits by tenant, so that one with many slow grammars takes turns with the others."""

        layers = checked_layers(model.layers)
        is_hybrid = any(isinstance(layer, Recurrent) or window_of(layer) for layer in layers)
        self._rewrites = RewritePointFinder.of(tokenizer) if tokenizer and is_hybrid else None
        self._ids = count()
        self._threads = asyncio.Semaphore(_MAX_THREADS)
        self._image_threads = asyncio.Semaphore(_MAX_THREADS)

    async def process(
        self,
        prompt: Prompt,
        decoding: Sampling | BeamSearch | None,
        salt: str | bytes | None,
        retention: Retention | None,
        urgency: int,
        tenant: str | bytes | None,
        partial_reuse: bool,
        conversation: str | None,
    ) -> Request:
        decoding = self._checked_decoding(self._defaults.sampling if decoding is None else decoding)
        tenant = _checked_tenant(tenant, salt)
        named_id = 0 if conversation is None else conversation_id(conversation, salt, tenant)
        checks.instance("partial_reuse", partial_reuse, bool)
        if retention is not None:
            checks.instance("retention", retention, Retention)
        urgency = checks.integer("urgency", urgency, -checks.MAX_INTEGER)
        request_id, drawn_seed = next(self._ids), self._seeds.getrandbits(64)
        is_messages = _is_messages(prompt)
        if is_messages and decoding.grammar is not None:
            prompt = Chat(cast(Any, prompt))  # Its `text` must match, so reasoning is split off.
        form = images = None
        continues_text, is_parsed = not is_messages, isinstance(prompt, Chat)
        asks_about_image = False
        if isinstance(prompt := await self._with_checked_images(prompt), Chat):
            read = partial(self._read_chat, decoding if is_parsed else None, salt)
            continues_text = bool(prompt.continued_text)
            asks_about_image = any(image_parts(prompt.messages[-1:]))
            prompt, images, grammar, form = await self._encoded(read, prompt)
            if grammar is not decoding.grammar:
                decoding = replace(decoding, grammar=grammar)
        if not len(tokens := await self.tokenize(prompt)):
            raise InvalidArgumentError("the prompt is empty: it needs at least one token")
        if images is None:
            self._refuse_bare_placeholders(tokens)
        room = checks.MAX_TOKEN if self.max_context is None else self.max_context - len(tokens)
        if room < 0:
            raise RequestTooLargeError(
                f"the prompt has {len(tokens)} tokens, but {self._limit} is {self.max_context}"
            )
        width = decoding.n if isinstance(decoding, Sampling) else decoding.width
        if isinstance(decoding, BeamSearch) and decoding.allowed is not None:
            room = min(room, decoding.allowed.max_length)
            width = max(1, min(width, len(decoding.allowed) - len(decoding.exclude)))
        seed = decoding.seed if isinstance(decoding, Sampling) else 0
        rewrite_point = self._rewrites.find(tokens) if self._rewrites else None
        if rewrite_point is None and images and asks_about_image:
            rewrite_point = images.media[-1].end  # Another question may take this one's place.
        request = Request(
            request_id=request_id,
            prompt=tokens,
            images=images,
            decoding=decoding,
            max_new_tokens=max(1, min(room, decoding.max_tokens or room)),
            width=width,
            salt=salt,
            retention=retention,
            urgency=urgency,
            tenant=tenant,
            conversation_id=named_id,
            partial_reuse=partial_reuse,
            rewrite_point=rewrite_point,
            arrival_s=self._clock(),
            eos_token_ids=self._defaults.stop_token_ids(decoding),
            continues_text=continues_text,
            seed=(drawn_seed if seed is None else seed % 2**64) - 2**63,
        )
        if decoding.grammar is not None:
            compile_for = partial(self._grammars.compile, decoding.grammar, salt=salt)
            async with self._compiling.setdefault(request.tenant, asyncio.Semaphore(_MAX_THREADS)):
                request.grammar = await self._in_thread(compile_for, request.eos_token_ids)
        if form is not None:
            context = tokens if continues_text else ()
            request.new_parser = partial(
                AnswerParser, form, context, decoding.stop, request.eos_token_ids
            )
        if isinstance(decoding, Sampling):
            request.outputs = [Output(index=index) for index in range(decoding.n)]
            for output in request.outputs if decoding.logprobs is not None else ():
                output.logprobs, output.top_logprobs = [], []
            if decoding.prompt_logprobs is not None:
                request.prompt_logprobs, request.prompt_top_logprobs = [None], [{}]
        return request

    async def process_scoring(
        self,
        context: Prompt,
        continuations: Iterable[str | Integers],
        salt: str | bytes | None,
        tenant: str | bytes | None,
    ) -> tuple[Request, list[Continuation]]:
        """Return a request that scores each distinct continuation, and the caller's, in order."""
        context, given = await self._tokenize_continuations(context, continuations)
        for index, tokens in enumerate(given):
            if not len(tokens):
                raise InvalidArgumentError(f"continuation {index} has no tokens")
            self._require_in_vocabulary(f"continuation {index}", int(tokens.max()))
        longest = max(map(len, given), default=1)
        decoding = Sampling(max_tokens=longest, temperature=0)
        request = await self.process(context, decoding, salt, None, 0, tenant, True, None)
        if request.max_new_tokens < longest:
            raise RequestTooLargeError(
                f"the context has {request.prompt_len} tokens and a continuation has {longest}, "
                f"but {self._limit} is {self.max_context}"
            )
        distinct = {tokens.tobytes(): Continuation(tokens) for tokens in given}
        request.continuations = tuple(sorted(distinct.values(), key=lambda own: -len(own.tokens)))
        request.outputs = [Output(index=index) for index in range(len(distinct))]
        num_forks = sum(len(own.tokens) > 1 for own in request.continuations)
        request.width = max(1, min(num_forks, self._max_step_tokens))
        request.new_parser = None
        return request, [distinct[tokens.tobytes()] for tokens in given]

    async def _tokenize_continuations(
        self, context: Prompt, continuations: Iterable[Any]
    ) -> tuple[Prompt, list[NDArray[np.int32]]]:
        """Return the continuations' tokens, and the context, which is tokenised if they need it."""
        items = checks.values_of("continuations", continuations)
        if len(items) > _MAX_CONTINUATIONS:
            raise RequestTooLargeError(
                f"there are {len(items):,} continuations, above the limit of {_MAX_CONTINUATIONS:,}"
            )
        texts = [item for item in items if isinstance(item, str)]
        if len(texts) not in (0, len(items)) or not all(isinstance(own, Iterable) for own in items):
            raise ArgumentTypeError("continuations must be all texts, or all lists of token ids")
        if "" in texts:
            raise InvalidArgumentError(f"continuation {texts.index('')} has no tokens")
        if not texts and not isinstance(context, str):
            return context, list(map(token_array, items))
        tokenizer = self._require_tokenizer("text")
        chars = sum(map(len, texts)) + (len(context) if isinstance(context, str) else 0)
        self._require_short(chars)

        def encode(context: Prompt) -> tuple[Prompt, Sequence[Any]]:
            if not isinstance(context, str):
                return context, encode_apart(tokenizer, texts)
            if not texts:
                return encode_context(tokenizer, context), items
            return encode_pairs(tokenizer, context, texts)

        is_long = chars + TAIL_CHARS * len(texts) > _INLINE_CHARS
        context, found = await self._in_thread(encode, context) if is_long else encode(context)
        return context, list(map(token_array, found))

    def _checked_decoding(self, decoding: object) -> Sampling | BeamSearch:
        if isinstance(decoding, Sampling):
            if decoding.stop_token_ids:
                self._require_in_vocabulary("stop_token_ids", max(decoding.stop_token_ids))
            held_off = self._defaults.stop_token_ids(decoding) if decoding.min_tokens else ()
            banned = {*decoding.suppress_tokens, *held_off}
            if (
                self._vocab_size
                and sum(token < self._vocab_size for token in banned) == self._vocab_size
            ):
                raise InvalidArgumentError("suppress_tokens and min_tokens leave no token to draw")
            if decoding.logit_bias:
                self._require_in_vocabulary("logit_bias", max(decoding.logit_bias))
        elif not isinstance(decoding, BeamSearch):
            kind = type(decoding).__name__
            raise ArgumentTypeError(f"decoding must be a Sampling or a BeamSearch, not {kind}")
        elif decoding.allowed is not None:
            self._require_in_vocabulary("the trie", decoding.allowed.max_token_id)
        if decoding.stop:
            self._require_tokenizer("a stop string")
        return decoding

    def _read_chat(
        self, decoding: Sampling | BeamSearch | None, salt: str | bytes | None, chat: Chat
    ) -> tuple[list[int], PromptImages | None, Any, AnswerFormat | None]:
        """Return a chat's tokens and images, and with a `decoding` its grammar and its format."""
        processor = self._require_images().processor if chat.images else None
        tokenizer = processor.tokenizer if processor else self._require_tokenizer("a chat")
        text, formats = tokenizer.render_chat(chat), tokenizer.response_format
        form = grammar = None
        try:
            if decoding is not None:
                form = AnswerFormat(tokenizer, chat, text) if formats.is_parsed(chat) else None
                grammar = formats.grammar(chat, text, decoding.grammar)
        except KVGroveError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"a tool's parameters are no schema: {error!r}") from error
        if processor is None:
            return tokenizer.encode_rendered(text), None, grammar, form
        return *processor.encode(chat, text, salt, self.max_context), grammar, form

    async def tokenize_with_media(
        self, prompt: Any, salt: str | bytes | None, add_special_tokens: bool = True
    ) -> tuple[NDArray[np.int32], tuple[Media, ...]]:
        _checked_tenant(None, salt)
        images = None
        if isinstance(prompt := await self._with_checked_images(prompt), Chat):
            prompt, images, *_ = await self._encoded(partial(self._read_chat, None, salt), prompt)
        return await self.tokenize(prompt, add_special_tokens), images.media if images else ()

    async def _with_checked_images(self, prompt: Any) -> Any:
        """Make a `Chat` of messages with images, and raise unless the model can take them."""
        if _is_messages(prompt) and any(image_parts(prompt)):
            prompt = Chat(prompt)
        if isinstance(prompt, Chat) and prompt.images:
            if not (support := self._require_images()).is_checked:
                await self._run(support.check, self._model)
            self._require_images()
        return prompt

    def _refuse_bare_placeholders(self, tokens: NDArray[np.int32]) -> None:
        """Raise for the ids of a chat whose images were lost. A lone placeholder may be sampled."""
        if isinstance(self._model, TransformersModel) and self._model.images is not None:
            is_placeholder = tokens == self._model.images.encoder.placeholder
            if (is_placeholder[1:] & is_placeholder[:-1]).any():
                raise InvalidArgumentError(
                    "the prompt has the placeholders of an image, but no image: send the chat "
                    "with its images, and not its token ids"
                )

    def _require_images(self) -> ImageSupport:
        model, reason = self._model, "only a model from from_pretrained can"
        if isinstance(model, TransformersModel):
            if model.images is not None and model.image_refusal is None:
                return model.images
            reason = str(model.image_refusal)
        raise InvalidArgumentError(f"the model takes no images: {reason}")

    async def tokenize(self, prompt: Any, add_special_tokens: bool = True) -> NDArray[np.int32]:
        is_list = isinstance(prompt, list | tuple) and len(prompt) > 0
        if isinstance(prompt, str):
            encode = self._require_tokenizer("a text prompt").encode
            prompt = await self._encoded(lambda text: encode(text, add_special_tokens), prompt)
        elif isinstance(prompt, Chat) or _is_messages(prompt):
            prompt = await self._encoded(self._require_tokenizer("a chat").encode_chat, prompt)
        elif isinstance(prompt, Mapping) or (is_list and isinstance(prompt[0], str)):
            kind = "a list of texts" if is_list else f"a {type(prompt).__name__}"
            raise ArgumentTypeError(
                f"a prompt is one text, a list of token ids or a list of chat messages, not {kind}"
            )
        tokens = token_array(prompt)
        self._require_in_vocabulary("the prompt", int(tokens.max(initial=0)))
        return tokens

    async def _encoded(self, encode: Callable[[Any], T], prompt: Any) -> T:
        self._require_short(chars := _chars_in(prompt))
        if isinstance(prompt, Chat) and prompt.images:
            return await self._in_thread(encode, prompt, self._image_threads)
        return await self._in_thread(encode, prompt) if chars > _INLINE_CHARS else encode(prompt)

    async def _in_thread(
        self, function: Callable[[Any], T], argument: Any, permits: asyncio.Semaphore | None = None
    ) -> T:
        """Call in a thread. After a cancellation, the thread keeps its permit until it ends."""
        loop, permits = running_loop(), permits or self._threads
        await permits.acquire()
        result = loop.run_in_executor(None, function, argument)
        result.add_done_callback(lambda _: permits.release())
        result.add_done_callback(asyncio.Future.exception)  # Its caller may have left.
        return await asyncio.shield(result)

    def _require_short(self, chars: int) -> None:
        context = self.max_context or checks.MAX_LENGTH
        limit = min(max(_MAX_CHARS_PER_TOKEN * context, _MIN_TEXT_LIMIT_CHARS), checks.MAX_LENGTH)
        if chars > limit:
            raise RequestTooLargeError(
                f"the prompt has {chars:,} characters, above the limit of {limit:,} for a context "
                f"of {context:,} tokens"
            )

    def _require_tokenizer(self, what: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidArgumentError(f"{what} needs a tokenizer, and the engine has none")
        return self._tokenizer

    def _require_in_vocabulary(self, what: str, token: int) -> None:
        if self._vocab_size is not None and token >= self._vocab_size:
            raise InvalidArgumentError(
                f"{what} has the token id {token}, outside the vocabulary of {self._vocab_size}"
            )


def _is_messages(prompt: object) -> bool:
    """Look at the first item alone, since a list of token ids may be long."""
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def conversation_id(name: str, salt: str | bytes | None, tenant: str | bytes | None) -> int:
    """Return a 64-bit digest that is never 0. Text stands for its bytes, as it does in a salt."""
    parts = checks.instance("conversation", name, str), salt, _checked_tenant(tenant, salt)
    raw = [part.encode(errors="surrogatepass") if isinstance(part, str) else part for part in parts]
    return int.from_bytes(hashlib.blake2b(repr(raw).encode(), digest_size=8).digest()) or 1


def _checked_tenant(tenant: str | bytes | None, salt: str | bytes | None) -> str | bytes | None:
    """Check both, and return the tenant, which defaults to the salt."""
    for name, value in ("salt", salt), ("tenant", tenant):
        if value is not None and not isinstance(value, bytes):
            checks.instance(name, value, str)
    return salt if tenant is None else tenant


def _chars_in(prompt: str | Chat | Sequence[Any]) -> int:
    """Count a text, or a chat's roles and contents. What is no plain text counts as it prints."""
    if isinstance(prompt, str):
        return len(prompt)
    if isinstance(prompt, Chat):
        prompt = [*prompt.messages, prompt.tools, prompt.template_kwargs]
    fields = (turn.values() if isinstance(turn, Mapping) else [turn] for turn in prompt)
    return sum(len(str(field)) for field in chain.from_iterable(fields))
