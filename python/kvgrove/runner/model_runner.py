"""One step of the model: the forward pass, sampling, and the drafts for the next step."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

import torch

from kvgrove.batch import ForwardBatch, RunnerFailure, RunnerOutput
from kvgrove.cache.forward import ForwardStep
from kvgrove.connector.worker import ConnectorWorker, LoadFailed
from kvgrove.lora.layers import LoRAWorker
from kvgrove.models.hf import TransformersModel
from kvgrove.models.lora import adapting
from kvgrove.models.protocol import Model
from kvgrove.runner.cuda_graphs import CudaGraphRunner
from kvgrove.runner.encoder import EncoderRunner
from kvgrove.sampling.sampler import SampledStep, Sampler
from kvgrove.spec_decode import Speculator
from kvgrove.storage.pool import KVPool

StepOutcome: TypeAlias = RunnerOutput | RunnerFailure | Callable[[], RunnerOutput]
"""A function stands for a step that a GPU is still running. It waits, and returns the output."""


class ModelRunner:
    """Runs batches in the executor's thread. It knows requests only from those batches."""

    step_type = ForwardStep

    def __init__(
        self,
        model: Model,
        pool: KVPool,
        sampler: Sampler,
        graphs: CudaGraphRunner | None,
        speculator: Speculator | None,
        connector: ConnectorWorker | None,
    ) -> None:
        self._model = model
        self._vocab_size: int | None = getattr(model, "vocab_size", None)
        self._pool = pool
        self._graphs = graphs
        self._is_plain_call = graphs is None
        self._speculator = speculator
        self._connector = connector
        self._sampler = sampler
        images = model.images if isinstance(model, TransformersModel) else None
        self.lora = LoRAWorker(model, pool.device)
        self._encoder = EncoderRunner(images, self.lora) if images else None
        self._has_failed = False

    def execute(self, batch: ForwardBatch) -> StepOutcome:
        """Run a step. This and its outcome raise only if the engine cannot go on.

        Call an outcome that is a function in this thread, before the step after the next.
        """
        if batch.finished_ids:
            self.remove_requests(batch.finished_ids)
        for request in batch.new_requests:
            self._sampler.add(request)
            if self._encoder is not None:
                self._encoder.add(request)
        if batch.follows_previous and self._has_failed:
            return RunnerFailure(None)

        self._has_failed, can_retry = True, True
        metadata = batch.metadata
        previous_tokens = None if metadata.token_sources is None else self._sampler.last_tokens()
        step = self.step_type(metadata, self._pool, previous_tokens)
        try:
            with torch.inference_mode():
                logits = self._forward(step, batch)
                can_retry = False
                output = RunnerOutput()
                unread = self._sampler.sample(metadata, logits, step.check_writes(), output)
                self._finish(step, batch, output)
        except BaseException as error:
            self._pool.require_usable()  # Otherwise the engine closes, so that health checks fail.
            step.close()
            failed_loads = self._connector.failed_loads if self._connector else set()
            cause = None if isinstance(error, LoadFailed) else error
            return RunnerFailure(cause, can_retry, failed_loads)
        self._has_failed = False
        return output if unread is None else partial(self._read, unread)

    def remove_requests(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._sampler.remove(request_id)
            if self._encoder is not None:
                self._encoder.remove(request_id)
            if self._speculator is not None:
                self._speculator.remove(request_id)

    def _forward(self, step: ForwardStep, batch: ForwardBatch) -> torch.Tensor:
        """Return the logits of the step's `logit_rows`."""
        if (scored := self._sampler.prepare(batch.sequences)) is not None:
            step.request_logits(scored)
        if self._encoder is not None and self._encoder.requests:
            self._encoder.prepare(step, batch.sequences)
        step.begin()
        if self._connector is not None and batch.connector is not None:
            with self._connector.around_pass(step, batch.connector):
                logits = self._run_model(step)
        elif self._is_plain_call and not batch.metadata.adapters:
            logits = self._model(step)
        else:
            logits = self._run_model(step)
        if not (rows := len(step.logit_indices())):
            return torch.empty(0, 0)
        if not isinstance(logits, torch.Tensor):
            raise TypeError(f"it returned a {type(logits).__name__}, not a tensor of logits")
        if logits.ndim != 2 or logits.shape[0] != rows or not logits.is_floating_point():
            raise ValueError(
                f"it returned {logits.dtype} {list(logits.shape)}, not floating-point logits of "
                f"the shape [{rows} logit rows, vocabulary]"
            )
        if self._vocab_size is not None and logits.shape[1] > self._vocab_size:
            return logits[:, : self._vocab_size]  # The further columns only pad the vocabulary.
        return logits

    def _run_model(self, step: ForwardStep) -> torch.Tensor:
        """Run the model with the step's adapters, or replay a graph in its place."""
        stacks = self.lora.arrange(step) if step.adapters else None
        with adapting(step, stacks.modules if stacks else {}, stacks.overrides if stacks else {}):
            graphs = self._graphs if step.images is None else None  # No graph has inputs for them.
            logits = graphs.replay(step, stacks) if graphs else None
            return self._model(step) if logits is None else logits

    def _read(self, step: SampledStep) -> RunnerOutput:
        """Wait for a step's output. Only the device can fail here, and that is permanent."""
        try:
            return step.read()
        except RuntimeError:
            self._pool.require_usable()
            raise

    def _finish(self, step: ForwardStep, batch: ForwardBatch, output: RunnerOutput) -> None:
        accepted = None
        if batch.metadata.draft_starts is not None:
            accepted = [output.accepted.get(seq.sample_id, []) for seq in batch.sequences]
        step.finish(accepted)
        if self._connector is not None:
            output.failed_loads.update(self._connector.failed_loads)
        if self._speculator is not None:
            self._speculator.propose(batch.sequences, output, self._sampler.requests)
