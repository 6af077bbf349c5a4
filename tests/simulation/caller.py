"""One caller of the engine: it asks, perhaps leaves early, and judges what it gets."""

import asyncio

import anyio

import kvgrove as kg
from tests.simulation.auditor import Injected
from tests.simulation.model import STATE
from tests.simulation.oracle import Span


class Caller:
    def __init__(self, life, request):
        self._life, self._request = life, request
        self._world, self._scenario = life.world, life.scenario
        self._rng = life.world.new_rng()
        self._streamed = {}
        self._most_deltas = None
        self._is_cut = False

    async def run(self):
        world, request, life = self._world, self._request, self._life
        self._first_version = int(life.engine.cache.model_id)
        self._first_shift = max(0, len(life.shifts.get(request.keywords["adapter"], ())) - 2)
        world.prompts.setdefault(request.keywords["salt"], []).append(request.prompt)
        world.note("arrival", request.prompt, request.decoding, request.keywords)
        try:
            result = await (
                self._leave_early() if self._scenario.has("cancellations") else self._ask()
            )
        except kg.OutputTruncatedError as error:
            world.note("OutputTruncatedError", request.prompt, str(error))
            if not self._may_be_cut():
                raise
            self._is_cut, result = True, error.result
            for output in result.outputs:
                output.finish_reason = output.finish_reason or "length"
        except kg.KVGroveError as error:
            world.note(type(error).__name__, request.prompt, str(error))
            if not self._is_due(error):
                raise
            result = None
        world.counts["held turn"] += life.engine.stats().conversations_held
        name = request.keywords["conversation"]
        if name and len(request.prompt) % 4 == 0 and life.engine.is_running:
            life.engine.end_conversation(name, salt=request.keywords["salt"])
            world.note("ended conversation", name)
        if result is not None:
            self._judge(result)
        elif self._streamed and isinstance(request.decoding, kg.Sampling):
            outputs = list(self._streamed.values())
            verdict = world.oracle.check_start(request, self._span(), outputs)
            assert verdict is not False, f"wrong deltas {outputs} for {request}"

    async def _leave_early(self):
        """asyncio's cancellation cuts through shields, and anyio's comes again at every wait."""
        rng, result = self._rng, None
        patience_s = rng.expovariate(1 / rng.choice([1e-3, 1e-2, 1e-1]))
        way = rng.choice(["asyncio", "anyio", "break"])
        if way == "asyncio":
            task = asyncio.create_task(self._ask())
            while not (await asyncio.wait([task], timeout=patience_s))[0]:
                task.cancel()
                patience_s = rng.uniform(0, 2e-3)
            result = None if task.cancelled() else task.result()
        elif way == "anyio":
            with anyio.move_on_after(patience_s):
                result = await self._ask()
        else:
            self._most_deltas = rng.randint(1, 6)
            result = await self._ask()
        if result is None:
            self._world.note("cancellation", self._request.prompt, way)
        return result

    async def _ask(self):
        request, engine = self._request, self._life.engine
        if not (request.streams or self._most_deltas):
            return await engine.generate(request.prompt, request.decoding, **request.keywords)
        async with engine.stream(request.prompt, request.decoding, **request.keywords) as deltas:
            count = 0
            async for delta in deltas:
                output = kg.Output(index=delta.index, logprobs=[])
                output = self._streamed.setdefault(delta.index, output)
                output.token_ids += delta.token_ids
                output.logprobs += delta.logprobs or ()
                if (count := count + 1) == self._most_deltas:
                    return None
            result = await deltas.result()
        streamed = {index: output.token_ids for index, output in self._streamed.items()}
        assert streamed == {output.index: output.token_ids for output in result.outputs}
        return result

    def _judge(self, result):
        world, request = self._world, self._request
        verdict = world.oracle.check(request, self._span(), result)
        assert verdict is not False, f"a wrong answer {result} for {request} in {self._span()}"
        kind = "search" if isinstance(request.decoding, kg.BeamSearch) else "sample"
        kind = "fork" if kind == "sample" and request.width > 1 else kind
        answers = [output.token_ids for output in result.outputs]
        event = f"right {kind}" if verdict else "answer across new weights"
        world.note(event, request.prompt, answers, result.cached_tokens)
        for keyword in "salt", "adapter", "retention", "urgency":
            world.counts[f"answer with {keyword}"] += bool(request.keywords[keyword])
        self._scenario.texts.append(request.prompt + answers[0])

        # The model cannot see a salt. A hit needs another prompt with it, or the answer to one.
        hit = request.prompt[: result.cached_tokens]
        others = (
            text for text in world.prompts[request.keywords["salt"]] if text is not request.prompt
        )
        assert len(hit) < len(request.prompt)
        assert not hit or any(other[: len(hit)] == hit[: len(other)] for other in others), (
            f"a hit of {len(hit)} tokens that nobody with its salt has asked for: {request}"
        )

    def _span(self):
        life, name = self._life, self._request.keywords["adapter"]
        versions = range(self._first_version, life.model.version + 1)
        return Span(
            versions=versions,
            shifts=set(life.shifts[name][self._first_shift :]) if name else {0},
            kept_old_kv=not life.continued.isdisjoint(versions[1:]),
            may_be_cut=self._is_cut,
        )

    def _may_be_cut(self):
        return (
            not self._fits(self._request.decoding.max_tokens) or self._scenario.shares["own loops"]
        )

    def _is_due(self, error):
        request, scenario = self._request, self._scenario
        match error:
            case kg.ModelError() | kg.ResourceError():
                return isinstance(error.__cause__, Injected)
            case kg.EngineClosedError():
                return self._life.is_closing and error.__cause__ is None
            case kg.QueueFullError():
                return not request.keywords["wait"]
            case kg.UnknownAdapterError():
                return self._world.counts["unloaded adapter"] > 0
            case kg.CacheFullError():
                return scenario.shares["own loops"] > 0
            case kg.RequestTooLargeError():
                return (
                    not self._fits(request.decoding.max_tokens if request.entries else 2)
                    or len(request.prompt) > (scenario.max_context or len(request.prompt))
                    or request.width > scenario.scheduler.max_step_tokens
                    or (STATE in scenario.layers and request.width >= scenario.cache.state_slots)
                )
        return False

    def _fits(self, new_tokens):
        """Whether the pool holds the prompt's whole blocks once, and the rest for each row."""
        request, config = self._request, self._scenario.cache
        shared = len(request.prompt) // config.tokens_per_block
        own = -(-(len(request.prompt) + new_tokens - 1) // config.tokens_per_block) - shared
        return (shared + own * request.width) * config.tokens_per_block <= config.max_tokens
