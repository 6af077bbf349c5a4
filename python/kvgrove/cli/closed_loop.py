"""`kvgrove replay --closed-loop`. Functions import what they need, to keep `--help` quick."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product, starmap
from typing import TYPE_CHECKING, Any, NamedTuple

from kvgrove import checks
from kvgrove.cli import terminal
from kvgrove.cli.terminal import counted, note, parse_size, split_list
from kvgrove.config import SchedulerConfig
from kvgrove.errors import InvalidArgumentError

if TYPE_CHECKING:
    from kvgrove.cli.capacity_report import CapacityReport
    from kvgrove.models.footprint import Footprint
    from kvgrove.replay.callers import GeneratedCaller
    from kvgrove.replay.capacity import Curve, Experiment, Target, Variant
    from kvgrove.replay.conversations import Conversation
    from kvgrove.replay.simulated_engine import StepCost
    from kvgrove.replay.workload import Workload

_POOL_TOKENS = 2_000_000


class _Flag(NamedTuple):
    """No flag has a default in the parser, so that one which does not apply can be refused."""

    name: str
    metavar: str
    help: str
    kind: Callable[[str], Any] = int
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] | None = None


_RUN_FLAGS = (
    _Flag("--agents", "LIST", "numbers of agents (default: a search for the most)", split_list),
    _Flag("--host-sizes", "LIST", "like --sizes (default: 0 and twice the pool)", split_list),
    _Flag("--admission", "LIST", "by conversation: on, off or on,off (default: on)", split_list),
    _Flag(
        "--latency-target", "SECONDS", "(default: three times an idle card's)", float, (1e-6, 1e6)
    ),
    _Flag(
        "--latency-statistic",
        "NAME",
        "that the target bounds: median, mean, p99 or worst (default: p99)",
        str.lower,
        choices=("median", "mean", "p99", "worst"),
    ),
    _Flag("--max-batch-size", "N", "the most requests in a step (default: 256)", int, (1, 2**20)),
    _Flag("--max-step-tokens", "N", "in a step (default: 2,048)", int, (1, 2**24)),
    _Flag("--duration", "SECONDS", "of virtual time for a row (default: chosen)", float, (1, 1e6)),
    _Flag("--scale", "N", "tokens and steps to simulate as one; 1 is slowest", int, (1, 1024)),
    _Flag("--seed", "N", "for the agents' choices (default: 1)", int, (0, 2**32)),
)
_COST_FLAGS = (
    _Flag("--step-ms", "TIME", "for the step itself", float, (1e-3, 1e6)),
    _Flag("--computed-token-us", "TIME", "for each token that it computes", float, (0, 1e6)),
    _Flag("--context-token-ns", "TIME", "for each token of its sequences", float, (0, 1e6)),
    _Flag("--loaded-token-us", "TIME", "for each token that comes from the host", float, (0, 1e6)),
)
_COST_FIELDS = {
    "--step-ms": ("step_s", 1e3),
    "--computed-token-us": ("computed_token_s", 1e6),
    "--context-token-ns": ("context_token_s", 1e9),
    "--loaded-token-us": ("loaded_token_s", 1e6),
}
"""Each flag's field of `StepCost`, and how many of its unit make a second."""

_GENERATED_FLAGS = (
    _Flag(
        "--workload", "NAME", "agent or chat (default: agent)", str.lower, None, ("agent", "chat")
    ),
    _Flag("--prompt-tokens", "N", "of the first prompt, after the system prompt", int, (1, 10**7)),
    _Flag("--added-tokens", "N", "that a later turn adds, as a tool's result", int, (1, 10**6)),
    _Flag("--turns", "N", "of a conversation", int, (1, 1000)),
    _Flag("--shared-tokens", "N", "of a system prompt that all have (default: 0)", int, (0, 10**7)),
)
_ANSWER_FLAGS = (
    _Flag("--output-tokens", "N", "of an answer, also instead of a file's", int, (1, 10**6)),
    _Flag("--pause", "SECONDS", "after an answer, also instead of a file's", float, (0, 3600)),
)
_TIME_UNIT = _Flag(
    "--time-unit",
    "UNIT",
    "s, ms, us or ns, if a file's times do not show theirs",
    str.lower,
    choices=("s", "ms", "us", "ns"),
)
_MEDIAN_FIELDS = {
    "--prompt-tokens": "first_tokens",
    "--added-tokens": "added_tokens",
    "--output-tokens": "output_tokens",
    "--pause": "pause_s",
    "--turns": "turns",
}
_GROUPS = {
    "closed loop": (
        "Agents who wait for each answer, on the real scheduler and cache, with a virtual clock.",
        _RUN_FLAGS,
    ),
    "closed loop: a step's cost": ("The defaults are assumed, and not measured.", _COST_FLAGS),
    "closed loop: conversations": (
        "They are those of TRACE, or else generated. Lengths, turns and pauses are medians.",
        (*_GENERATED_FLAGS, *_ANSWER_FLAGS, _TIME_UNIT),
    ),
}
_FLAGS = [flag for _, flags in _GROUPS.values() for flag in flags]


def declare(parser: argparse.ArgumentParser) -> None:
    for title, (about, flags) in _GROUPS.items():
        add = parser.add_argument_group(title, about).add_argument
        if flags is _RUN_FLAGS:
            add("--closed-loop", action="store_true", help="find how many agents a card carries")
        for flag in flags:
            add(flag.name, type=flag.kind, metavar=flag.metavar, help=flag.help)


def _value(args: argparse.Namespace, flag: str) -> Any:
    return getattr(args, flag[2:].replace("-", "_"))


def check_flags(args: argparse.Namespace) -> None:
    """Refuse the flags that do not apply, in either mode, and values that are out of range."""

    def refuse(flags: Iterable[str], cause: str) -> None:
        for flag in flags:
            if _value(args, flag) is not None:
                raise InvalidArgumentError(f"{flag} {cause}")

    if not args.closed_loop:
        refuse((flag.name for flag in _FLAGS), "needs --closed-loop")
        if args.trace is None:
            raise InvalidArgumentError("give a TRACE, or --closed-loop for generated agents")
    elif args.trace is None:
        refuse(["--trace-block-tokens", "--time-field", "--time-unit"], "needs a TRACE")
    else:
        refuse((flag.name for flag in _GENERATED_FLAGS), "is for generated agents, not for a TRACE")
        if args.pause is not None:
            refuse(["--time-unit"], "is for the file's pauses, which --pause replaces")
    for flag in _FLAGS:
        if (value := _value(args, flag.name)) is None:
            continue
        if flag.choices:
            checks.choice(flag.name, value, *flag.choices)
        elif flag.limits and flag.kind is int:
            checks.integer(flag.name, value, *map(int, flag.limits))
        elif flag.limits:
            checks.real(flag.name, value, *flag.limits)


def plan_capacity(
    args: argparse.Namespace,
    policies: Sequence[Any],
    sizes: Sequence[int],
    footprint: "Footprint | None",
    read: "Callable[[], Workload]",
) -> "CapacityReport":
    from kvgrove.cli.capacity_report import CapacityReport
    from kvgrove.replay import capacity

    token_bytes = footprint.token_bytes if footprint else None
    if token_bytes == 0:
        raise InvalidArgumentError(f"{args.model} has no attention layer, so no size in tokens")
    variants = _variants(args, policies, sizes or [_POOL_TOKENS], token_bytes)
    counts = sorted({_agent_count(text, capacity.MAX_AGENTS) for text in args.agents or []})
    cost, assumed_costs = _step_cost(args)
    conversations = _generated(args) if args.trace is None else _logged(args, read(), cost)
    experiment = _experiment(args, conversations, cost, variants, footprint)

    statistic = args.latency_statistic or "p99"
    target = capacity.choose_target(experiment, statistic)
    if args.latency_target is not None:
        target = capacity.Target(statistic, args.latency_target)
    counts = counts or capacity.choose_agents(experiment, variants)
    # A turn that is open at the end counts with its wait so far, so a short run meets any target.
    least_s = 2 * target.latency_s
    duration_s = args.duration or max(experiment.choose_duration_s(counts[-1]), least_s)
    if duration_s < least_s:
        raise InvalidArgumentError(
            f"--duration must be at least twice the latency target of {target.latency_s:,g} s"
        )
    experiment = replace(experiment, duration_s=duration_s)
    note(f"Each row is {duration_s:,.0f} s of virtual time, at a scale of {experiment.scale:,}.")

    return CapacityReport(
        experiment=experiment,
        curves=_curves(experiment, variants, counts, None if args.agents else target),
        target=target,
        assumed_costs=assumed_costs,
        token_bytes=token_bytes,
    )


def _variants(
    args: argparse.Namespace, policies: Sequence[Any], sizes: Sequence[int], token_bytes: int | None
) -> "list[Variant]":
    from kvgrove.replay.capacity import Variant

    hosts = sorted(
        {parse_size(text, token_bytes, "--host-sizes") for text in args.host_sizes or []}
    )
    admissions = dict.fromkeys(
        checks.choice("--admission", text.lower(), "on", "off") == "on"
        for text in args.admission or ["on"]
    )
    settings = (product([size], hosts or [0, 2 * size], policies, admissions) for size in sizes)
    return [variant for some in settings for variant in starmap(Variant, some)]


def _agent_count(text: str, limit: int) -> int:
    if not text.isdecimal() or len(text) > 20:
        raise InvalidArgumentError(f"--agents must be numbers, such as 10,20,40, not {text!r}")
    return checks.integer("each of --agents", int(text), 1, limit)


def _step_cost(args: argparse.Namespace) -> "tuple[StepCost, dict[str, str]]":
    """Return the costs, and for each field that is assumed its flag with the default."""
    from kvgrove.replay.simulated_engine import StepCost

    given, assumed = {}, {}
    for flag, (name, per_second) in _COST_FIELDS.items():
        if (value := _value(args, flag)) is None:
            assumed[name] = f"{flag} {getattr(StepCost(), name) * per_second:g}"
        else:
            given[name] = value / per_second
    return StepCost(**given), assumed


def _caller(args: argparse.Namespace) -> "GeneratedCaller":
    """Return the built-in caller with the medians that are given, and the same spreads."""
    from kvgrove.replay.callers import AGENT, CHAT

    caller = CHAT if args.workload == "chat" else AGENT
    changes: dict[str, Any] = {}
    for flag, name in _MEDIAN_FIELDS.items():
        if (median := _value(args, flag)) is not None:
            changes[name] = (own := getattr(caller, name)).times(median / own.median)
    if args.turns == 1:
        changes["turns"] = replace(changes["turns"], sigma=0)
    caller = replace(caller, **changes, shared_tokens=args.shared_tokens or 0)
    turn_tokens = caller.added_tokens.median + caller.output_tokens.median
    usual_tokens = caller.first_tokens.median + caller.turns.median * turn_tokens
    max_tokens = max(caller.max_tokens, int(3 * usual_tokens)) + caller.shared_tokens
    return replace(caller, max_tokens=max_tokens)


def _generated(args: argparse.Namespace) -> "list[Conversation]":
    from kvgrove.replay.conversations import generate_conversations

    caller = _caller(args)
    medians = (
        f"{flag} {round(getattr(caller, name).median, 3 if flag == '--pause' else 0):.10g}"
        for flag, name in _MEDIAN_FIELDS.items()
    )
    note(f"Conversations are generated, with these medians:\n  {' '.join(medians)}")
    return generate_conversations(caller)


def _logged(
    args: argparse.Namespace, workload: "Workload", cost: "StepCost"
) -> "list[Conversation]":
    from kvgrove.replay.conversations import find_conversations

    if args.time_unit and not workload.time_field:
        raise InvalidArgumentError("--time-unit needs requests that have times")
    if args.time_unit and workload.time_unit:
        raise InvalidArgumentError(f"{workload.time_field} shows its unit: leave out --time-unit")
    unit = (workload.time_unit or args.time_unit) if args.pause is None else None
    workload = replace(workload, time_unit=unit)
    if args.output_tokens is not None:
        workload = replace(workload, output_tokens=[None] * len(workload.prompts))
    caller = _caller(args)
    with terminal.progress("Finding the conversations"):
        conversations, outputs, pauses = find_conversations(workload, caller, cost.step_s)
    if len(conversations) == len(workload.prompts):
        raise InvalidArgumentError(
            f"{args.trace} has no conversations, since no prompt extends an earlier one: replay it "
            f"without --closed-loop, or leave it out for generated agents"
        )
    requests = counted(len(workload.prompts), "request")
    note(f"Found {counted(len(conversations), 'conversation')} in {requests}.")
    if workload.time_field and not unit and args.pause is None:
        note(f"{workload.time_field} has no unit. With --time-unit, it gives the pauses.")
    for what, logged, median in (
        ("answers' lengths", outputs, f"{caller.output_tokens.median:,.0f} tokens"),
        ("pauses", pauses, f"{caller.pause_s.median:g} s"),
    ):
        if missing := len(workload.prompts) - logged:
            note(f"{missing:,} of the {what} are generated, with a median of {median}.")
    return conversations


def _experiment(
    args: argparse.Namespace,
    conversations: "list[Conversation]",
    cost: "StepCost",
    variants: "Sequence[Variant]",
    footprint: "Footprint | None",
) -> "Experiment":
    """Return an experiment with only those turns that every variant can run."""
    from kvgrove.replay.capacity import Experiment, choose_scale
    from kvgrove.replay.conversations import cut_to

    defaults = SchedulerConfig()
    experiment = Experiment(
        conversations=conversations,
        cost=cost,
        scheduler=SchedulerConfig(
            max_batch_size=args.max_batch_size or defaults.max_batch_size,
            max_step_tokens=args.max_step_tokens or defaults.max_step_tokens,
        ),
        tokens_per_block=args.tokens_per_block,
        seed=1 if args.seed is None else args.seed,
    )
    if footprint:
        experiment = replace(experiment, layers=footprint.layers, token_bytes=footprint.token_bytes)
    scale = choose_scale(experiment, variants[0].size_tokens)
    experiment = replace(experiment, scale=args.scale or scale)
    if experiment.scale > scale:
        note(f"A scale above {scale:,} can distort the figures for this work and this pool.")
    limits = [*map(experiment.max_request_tokens, variants), footprint and footprint.max_context]
    limit = min((tokens for tokens in limits if isinstance(tokens, int)), default=checks.MAX_TOKEN)
    room = f"the {limit:,} tokens that the pool{' and the model take' if footprint else ' takes'}"
    if not (kept := cut_to(conversations, limit)):
        raise InvalidArgumentError(f"every conversation begins with more than {room}")
    before, after = (sum(len(one.turns) for one in some) for some in (conversations, kept))
    if after < before:
        note(f"Left out {before - after:,} of {before:,} turns, which are longer than {room}.")
    return replace(experiment, conversations=kept)


def _curves(
    experiment: "Experiment",
    variants: "Sequence[Variant]",
    counts: Sequence[int],
    search_for: "Target | None",
) -> "list[Curve]":
    """Run each number of agents, and then those that the search for a target asks for."""
    from kvgrove.replay.capacity import Curve, next_agents

    curves: list[Curve] = []
    with terminal.progress("Simulating", len(variants) * len(counts)) as bar:
        for variant in variants:
            curve, pending = Curve(variant, {}), list(counts)
            while pending:
                agents = pending.pop(0)
                done = len(curves) * len(counts) + min(len(curve.points), len(counts) - 1)
                bar.update(done, f"Simulating {counted(agents, 'agent')}")
                points = curve.points | {agents: experiment.measure(variant, agents)}
                curve = Curve(variant, dict(sorted(points.items())))
                if not pending and search_for and (more := next_agents(curve, search_for)):
                    pending.append(more)
            curves.append(curve)
    return curves
