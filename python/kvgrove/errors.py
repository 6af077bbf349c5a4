"""Every error that kvgrove raises."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvgrove.outputs import Result


class KVGroveError(Exception):
    """The base of all kvgrove's errors."""

    prompt_index: int | None = None
    """The place of the prompt at fault, if the error is one prompt's in a call of an `LLM`."""


class InvalidArgumentError(KVGroveError, ValueError):
    """An argument has a value that cannot be used."""


class ArgumentTypeError(KVGroveError, TypeError):
    """An argument has the wrong type, or a tensor the wrong dtype."""


class GrammarError(InvalidArgumentError):
    """A grammar does not compile, or in mid-answer passes a limit or leaves no token to draw."""


class CacheFullError(KVGroveError):
    """There is no room now. There may be once other sequences close."""


class OutputTruncatedError(CacheFullError):
    """The cache had no room for the whole answer. `result` has all that was generated."""

    def __init__(self, message: str, result: "Result") -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.result), vars(self)


class RequestTooLargeError(KVGroveError, ValueError):
    """The request could not run even if it were alone."""


class SequenceBusyError(KVGroveError):
    """A step that has not ended holds the sequence."""


class SequenceClosedError(KVGroveError):
    """The sequence has been closed."""


class StaleStepError(KVGroveError):
    """The step has been committed or aborted."""


class QueueFullError(KVGroveError):
    """`max_waiting` requests are waiting, and the caller chose not to wait."""


class EngineClosedError(KVGroveError):
    """The engine is not running: it is outside its `async with`, or belongs to another loop."""


class RequestCancelledError(KVGroveError):
    """The request was cancelled, or its stream was left, before it ended."""


class ModelLoadError(KVGroveError):
    """The model or its tokenizer could not be found or read."""


class UnsupportedModelError(ModelLoadError, ValueError):
    """The model could give other answers under kvgrove than it gives alone."""


class UnknownAdapterError(KVGroveError, ValueError):
    """No adapter is loaded under the name."""


class AdapterLoadError(KVGroveError):
    """The adapter's files could not be found or read."""


class UnsupportedAdapterError(AdapterLoadError, ValueError):
    """The adapter is for another model, or could give other answers here than under PEFT."""


class AdapterTooLargeError(AdapterLoadError, ValueError):
    """The adapter would not fit a cache of adapters even if it were alone."""


class ModelError(KVGroveError, RuntimeError):
    """The model failed in a step. Its own exception, if any, is the `__cause__`."""


class LogitsProcessorError(KVGroveError, RuntimeError):
    """A logits processor raised, or left no token. Its own exception is the `__cause__`."""


class ResourceError(KVGroveError, RuntimeError):
    """A resource manager failed. Its own exception is the `__cause__`."""


class DeviceError(KVGroveError, RuntimeError):
    """The device is missing or out of memory, or its kernels do not build, launch or check out."""


class StoreError(KVGroveError):
    """A store could not be read or written. To a cache, that is a miss."""


class MissingExtraError(KVGroveError, ImportError):
    """A feature needs packages that are not installed. The message has the command."""
