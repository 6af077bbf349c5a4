"""Finds out whether a model consists only of parts that the CPU's fused layers have.

The load-time check cannot be left to find a difference: in half precision, it misses small ones. So
a model must be transformers' own and unmodified, each part must behave as ours does in float32
(`part_probes`), and a trace (`tracing`) must show the parts joined as ours are (`wiring`).
"""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from kvgrove.models.hf import PAGED, forward_packed, select_attention
from kvgrove.models.hooks import forward_hooks
from kvgrove.models.identity import user_code
from kvgrove.models.image_text import decoder_of
from kvgrove.models.layer_parts import DecoderParts, Norm, Rotary
from kvgrove.models.part_probes import probe_convolution, probe_experts, probe_norm
from kvgrove.models.recurrent import Mixer, find_mixers
from kvgrove.models.tracing import TOKENS, Tracer, UnrecognizedError, standing_in
from kvgrove.models.wiring import Wiring

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TRAINING_FLAGS = {"training", "gradient_checkpointing"}


def recognize(module: "PreTrainedModel") -> DecoderParts:
    """Return the parts of a module that is not yet redirected, or raise `UnrecognizedError`.

    Its attention may be left `PAGED`.
    """
    try:
        _require_unmodified(module)
        with torch.inference_mode(), torch.device("cpu"):
            return _Pass(module).run()
    except UnrecognizedError:
        raise
    except Exception as error:  # A model of another design can fail anywhere on the stand-ins.
        raise UnrecognizedError(f"its trace failed with {type(error).__name__}") from error


def _require_unmodified(module: "PreTrainedModel") -> None:
    for phrase, _ in user_code(module):
        raise UnrecognizedError(phrase)
    if any(map(forward_hooks, module.modules())):
        raise UnrecognizedError("it has a forward hook")
    decoder: Any = decoder_of(module)
    with torch.device("meta"):
        built = type(decoder)(copy.deepcopy(decoder.config))
    own = dict(decoder.named_modules(remove_duplicate=False))
    for path, new in built.named_modules():
        if not path or _is_rotary(new) or isinstance(new, torch.nn.Embedding):
            continue  # Fused layers call these.
        part: Any = own.get(path)
        if type(part) is not type(new) or not _settings(new) <= _settings(part):
            raise UnrecognizedError(f"its {path} is not as transformers builds it")


def _settings(part: torch.nn.Module) -> set[tuple[str, object]]:
    return {
        (name, value)
        for name, value in vars(part).items()
        if isinstance(value, int | float | str)
        and not (name.startswith("_") or name in _TRAINING_FLAGS)
    }


def _is_rotary(part: torch.nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name in vars(part)["_buffers"])


class _Pass:
    """One traced pass, and the handler of its attention."""

    def __init__(self, module: "PreTrainedModel") -> None:
        self._module, self._tracer = module, Tracer()
        self._tokens = torch.zeros(TOKENS, dtype=torch.int64)
        self._positions = torch.arange(TOKENS)
        self._norms: dict[object, Norm] = {}

    def run(self) -> DecoderParts:
        module, tracer = self._module, self._tracer
        parts = dict(module.named_modules(remove_duplicate=False))
        mixers = {mixer.module: mixer for mixer in find_mixers(module)}
        select_attention(module, PAGED)
        with ExitStack() as stack:
            for path, part in parts.items():
                if forward := self._stand_in(path, part, mixers.get(part)):
                    stack.enter_context(standing_in(part, forward))
            with tracer:
                rows = torch.arange(TOKENS)
                logits = forward_packed(module, self, self._tokens, self._positions, rows)
        tracer.require_followed("the output", logits)
        self._require_own_weights(parts)
        softcap = getattr(module.config.get_text_config(), "final_logit_softcapping", None)
        return Wiring(tracer).decoder(logits, softcap)

    def _require_own_weights(self, parts: dict[str, torch.nn.Module]) -> None:
        """Refuse a matrix that is used twice, since an adapter knows it by one path only."""
        calls = [call for call in self._tracer.calls if call.kind in ("linear", "router")]
        uses = Counter(call.path for call in calls)
        for call in calls:
            bias = parts[call.path].bias if call.kind == "linear" else None
            if uses[call.path] > 1:
                raise UnrecognizedError(f"it uses {call.path} twice")
            if call.details is not bias:
                raise UnrecognizedError(f"{call.path} adds an unknown bias")
        owners = [part for part in parts.values() if list(part.parameters(recurse=False))]
        if len(set(owners)) < len(owners):
            raise UnrecognizedError("it has one module in two places")

    def _stand_in(self, path: str, part: Any, mixer: Mixer | None) -> Callable[..., Any] | None:
        """Tell a part's kind from its tensors. Return what replaces its `forward`, if anything."""
        tracer, own = self._tracer, dict(part.named_parameters(recurse=False))
        shapes = {name: weight.ndim for name, weight in own.items()}
        for name, tensor in (*own.items(), *part.named_buffers(recurse=False)):
            if tensor.ndim == 1:
                tracer.vectors[id(tensor)] = f"{path}.{name}"
        if part is self._module.get_input_embeddings():
            return partial(self._embed, path, part)
        if mixer:
            return partial(self._convolve, path, mixer)
        if _is_rotary(part):
            return partial(self._rotate, path, part.forward)
        if shapes == {"weight": 1} and not list(part.children()):
            return partial(self._normalize, path, part)
        if shapes == {"gate_up_proj": 3, "down_proj": 3}:
            return partial(self._route, path, part)
        if shapes.get("weight") == 2 and not isinstance(part, torch.nn.Embedding):
            kind = "linear" if isinstance(part, torch.nn.Linear) else "router"
            tracer.linears[id(part.weight)] = kind, path
        return None

    def _embed(self, path: str, part: Any, tokens: torch.Tensor) -> torch.Tensor:
        _require_given(tokens, self._tokens, path)
        return self._tracer.note("embedding", path, (), 1, TOKENS, part.weight.shape[1])

    def _rotate(
        self, path: str, forward: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, ...]:
        positions = kwargs.pop("position_ids") if "position_ids" in kwargs else args[0]
        _require_given(positions, self._positions, path)
        rotary = Rotary(path, args[1:], tuple(kwargs.items()))
        if not all(isinstance(value, str) for value in (*rotary.args, *kwargs.values())):
            raise UnrecognizedError(f"{path} takes more than positions")
        with self._tracer.paused():
            first, second = torch.stack(forward(x, positions, *rotary.args, **kwargs)).chunk(2, -1)
        if first.shape[:-1] != (2, 1, TOKENS) or not first.equal(second):
            raise UnrecognizedError(f"{path} does not give each angle twice")
        table = self._tracer.note("rotary", path, (), 2, TOKENS, first.shape[-1], details=rotary)
        return torch.cat([table, table], dim=-1).chunk(2)

    def _normalize(self, path: str, part: Any, x: torch.Tensor) -> torch.Tensor:
        if x.shape[-1] != len(part.weight):
            raise UnrecognizedError(f"{path} is not an RMS norm")
        key = type(part), len(part.weight), frozenset(_settings(part))
        if key not in self._norms:
            self._norms[key] = self._probed(part, partial(probe_norm, path, part))
        norm = self._norms[key]._replace(path=path)
        return self._tracer.note("norm", path, (x,), *x.shape, details=norm)

    def _route(self, path: str, part: Any, *inputs: torch.Tensor) -> torch.Tensor:
        activation = self._probed(part, partial(probe_experts, path, part))
        return self._tracer.note("experts", path, inputs, *inputs[0].shape, details=activation)

    def _convolve(
        self, path: str, mixer: Mixer, hidden_states: torch.Tensor, *_: Any, **__: Any
    ) -> torch.Tensor:
        found = self._probed(mixer.module, partial(probe_convolution, path, mixer))
        shape = hidden_states.shape
        return self._tracer.note("convolution", path, (hidden_states,), *shape, details=found)

    def _probed(self, part: torch.nn.Module, probe: Callable[[], Any]) -> Any:
        """Run a probe on a part's own `forward`, outside this pass."""
        with self._tracer.paused(), standing_in(part, partial(type(part).forward, part)):
            return probe()

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None, options: dict[str, Any]
    ) -> torch.Tensor:
        if v is None or k.shape != v.shape or k.shape[-1] != q.shape[-1]:
            raise UnrecognizedError("its keys and values differ in size")
        if any(options.get(name) is not None for name in ("s_aux", "indices")):
            raise UnrecognizedError("its attention has sinks or an indexer")
        _, heads, _, dim = q.shape
        scale = options.get("scaling")
        scoring = float(dim**-0.5 if scale is None else scale), options.get("softcap") or None
        return self._tracer.note(
            "attention", "attention", (q, k, v), TOKENS, heads, dim, details=scoring
        )

    def mix(self, *_: Any, **__: Any) -> NoReturn:
        raise UnrecognizedError("it has been redirected")

    index = mix


def _require_given(tensor: torch.Tensor, given: torch.Tensor, path: str) -> None:
    """Demand the very memory: a function of small token ids or positions may leave them alone."""
    if tensor.shape != (1, TOKENS) or tensor.data_ptr() != given.data_ptr():
        raise UnrecognizedError(f"{path} does not take the step's own tokens or positions")
