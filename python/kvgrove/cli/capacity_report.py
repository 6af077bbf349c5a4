"""The result of `kvgrove replay --closed-loop`, as a table with its answer, JSON or a chart."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from kvgrove.cli.terminal import counted, format_bytes, format_table, format_tokens
from kvgrove.replay.capacity import Curve, Experiment, Target, Variant

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LATENCIES = "median", "mean", "p99", "worst"


@dataclass(frozen=True, slots=True, kw_only=True)
class CapacityReport:
    experiment: Experiment
    curves: Sequence[Curve]
    target: Target

    assumed_costs: dict[str, str]
    """The fields of `StepCost` that were not given, each with its flag and default."""

    token_bytes: int | None

    def as_json(self) -> str:
        result = {
            "costs": asdict(self.experiment.cost),
            "assumed_costs": list(self.assumed_costs),
            "scale": self.experiment.scale,
            "duration_s": self.experiment.duration_s,
            "seed": self.experiment.seed,
            "target": self.target._asdict(),
            "curves": list(map(self._curve_as_dict, self.curves)),
        }
        return json.dumps(result, indent=2)

    def _curve_as_dict(self, curve: Curve) -> dict[str, Any]:
        fields = curve.variant._asdict()
        if self.token_bytes:
            fields["size_bytes"] = curve.variant.size_tokens * self.token_bytes
            fields["host_bytes"] = curve.variant.host_tokens * self.token_bytes
        points = [{"agents": agents, **point._asdict()} for agents, point in curve.points.items()]
        return fields | {"max_agents": curve.max_agents(self.target), "points": points}

    def as_table(self) -> str:
        rows = [
            {
                **self._settings(curve.variant),
                "Agents": f"{agents:,}",
                "Turns/s": f"{point.turns_per_s:.3f}",
                "Hit rate": f"{point.hit_rate:.1%}",
                **{
                    name.capitalize(): f"{getattr(point, f'{name}_latency_s'):,.1f} s"
                    for name in _LATENCIES
                },
            }
            for curve in self.curves
            for agents, point in curve.points.items()
        ]
        lines = [
            format_table([[name, *(row[name] for row in rows)] for name in rows[0]]),
            "",
            f"With a {self.target.statistic} latency of at most {self.target.latency_s:,g} s:",
            *(f"  {self._label(curve.variant)}: {self._answer(curve)}" for curve in self.curves),
        ]
        if self.assumed_costs:
            lines += ["", "These costs are assumed, and were not measured on any GPU:"]
            lines += [f"  {' '.join(self.assumed_costs.values())}"]
        return "\n".join(lines)

    def _answer(self, curve: Curve) -> str:
        most, too_many = curve.max_agents(self.target), curve.too_many(self.target)
        if not most:
            return f"the target is missed even with {counted(min(curve.points), 'agent')}."
        carried = f"{counted(most, 'agent')} at {curve.points[most].turns_per_s:.3f} turns/s"
        return f"{carried}, " + (f"but not {too_many:,}." if too_many else "and no more were run.")

    def _settings(self, variant: Variant) -> dict[str, str]:
        """Return the sizes, and those other settings that are not the defaults in every curve."""
        settings = {
            "Pool": self._size(variant.size_tokens),
            "Host": self._size(variant.host_tokens),
        }
        if any(curve.variant.policy != "adaptive" for curve in self.curves):
            settings["Policy"] = variant.policy
        if not all(curve.variant.admit_conversations for curve in self.curves):
            settings["Admission"] = "on" if variant.admit_conversations else "off"
        return settings

    def _label(self, variant: Variant) -> str:
        return ", ".join(f"{name.lower()} {text}" for name, text in self._settings(variant).items())

    def _size(self, tokens: int) -> str:
        if not tokens:
            return "none"
        return (
            format_bytes(tokens * self.token_bytes) if self.token_bytes else format_tokens(tokens)
        )

    def draw(self, figure: "Figure", title: str) -> None:
        from matplotlib.ticker import LogLocator, MaxNLocator, StrMethodFormatter

        figure.set_figheight(8)
        rates, latencies = figure.subplots(2, sharex=True)
        statistic, target_s = self.target
        colours: dict[Variant, str] = {}
        for curve in self.curves:
            agents, points = list(curve.points), curve.points.values()
            style = "o-" if curve.variant.admit_conversations else "o--"
            pair = curve.variant._replace(admit_conversations=True)
            colour = colours.setdefault(pair, f"C{len(colours)}")
            turns_per_s = [point.turns_per_s for point in points]
            rates.plot(agents, turns_per_s, style, color=colour, label=self._label(curve.variant))
            seconds = [getattr(point, f"{statistic}_latency_s") for point in points]
            latencies.plot(agents, seconds, style, color=colour)
        rates.set(ylabel="Turns a second", ylim=(0, None))
        rates.set_title(title, parse_math=False)
        rates.legend(title="Step costs are assumed" if self.assumed_costs else None)
        latencies.axhline(target_s, color="gray", linestyle=":", label=f"target: {target_s:,g} s")
        label = f"{statistic.capitalize()} latency in seconds"
        latencies.set(xlabel="Agents", ylabel=label, yscale="log")
        latencies.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        latencies.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        latencies.minorticks_off()
        latencies.xaxis.set_major_locator(MaxNLocator(integer=True))
        latencies.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        latencies.legend()
