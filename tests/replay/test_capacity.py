"""`kvgrove replay --closed-loop`, as a user runs it."""

import json
import re

import pytest
import transformers

from tests.replay.support import json_lines, run

QUICK = "--duration", 600, "--scale", 256
FREE = "--computed-token-us", 0, "--context-token-ns", 0, "--loaded-token-us", 0


def plan(capsys, *flags):
    status, out, err = run(capsys, "--closed-loop", "--json", *flags)
    assert status == 0, err
    return json.loads(out)


def points(capsys, *flags):
    return [point for curve in plan(capsys, *flags)["curves"] for point in curve["points"]]


@pytest.fixture
def log(tmp_path):
    """One conversation, with prompts of 640 and 960 tokens and answers of 64."""
    rows = [{"prompt": [5] * length, "output_length": 64} for length in (640, 960)]
    (path := tmp_path / "log").write_text(json_lines(rows))
    return path


@pytest.mark.parametrize("scale", [1, 16])
def test_one_agents_figures_follow_from_the_log_and_the_costs(scale, log, capsys):
    costs = "--step-ms", 100, "--computed-token-us", 1000, "--context-token-ns", 10_000
    flags = "--agents", 1, "--host-sizes", 0, "--sizes", "20k", "--duration", 200, "--pause", 0
    [point] = points(capsys, log, *costs, *flags, "--scale", scale)
    first, second = (
        64 * 0.1 + computed * 1e-3 + 64 * (prompt + 32) * 1e-5
        for prompt, computed in ((640, 704), (960, 320))
    )
    assert point["worst_latency_s"] == pytest.approx(first, rel=0.01)
    assert point["turns_per_s"] == pytest.approx(2 / (first + second), rel=0.05)
    assert point["hit_rate"] == pytest.approx(704 / 1600, abs=0.03)


def test_the_search_finds_the_most_agents_that_the_batch_size_allows(log, capsys):
    """A turn takes 6.4 s alone, and with more agents than the batch holds some wait for another."""
    flags = "--step-ms", 100, *FREE, "--max-batch-size", 7, "--pause", 0, "--host-sizes", 0
    target = "--latency-target", 8.5, "--latency-statistic", "worst", "--duration", 60
    [curve] = plan(capsys, log, *flags, *target, "--scale", 16)["curves"]
    assert curve["max_agents"] == 7
    assert 8 in [point["agents"] for point in curve["points"]]


def test_host_memory_and_admission_help_agents_who_outgrow_the_pool(capsys):
    flags = "--sizes", "1M", "--host-sizes", "0,4M", "--admission", "on,off", "--agents", 24
    curves = plan(capsys, *flags, "--duration", 1500, "--scale", 256)["curves"]
    hits = {
        (c["host_tokens"], c["admit_conversations"]): c["points"][0]["hit_rate"] for c in curves
    }
    assert hits[0, False] + 0.2 < min(hits[0, True], hits[4_000_000, False])


def test_a_scaled_run_agrees_with_a_less_scaled_one(capsys):
    flags = "--agents", 12, "--host-sizes", 0, "--duration", 600, "--admission", "off"
    [scaled], [finer] = points(capsys, *flags), points(capsys, *flags, "--scale", 8)
    for key in "turns_per_s", "hit_rate", "mean_latency_s", "p99_latency_s":
        assert scaled[key] == pytest.approx(finer[key], rel=0.1)


def test_a_shared_system_prompt_is_all_that_single_turns_hit(capsys):
    sizes = "--workload", "chat", "--turns", 1, "--prompt-tokens", 256, "--shared-tokens", 25_600
    [point] = points(capsys, *QUICK, *sizes, "--agents", 8, "--host-sizes", 0)
    assert 0.95 < point["hit_rate"] <= 100 / 101


def test_a_models_windows_save_memory(tmp_path, capsys):
    hits = []
    for kind in "full_attention", "sliding_attention":
        transformers.Gemma3TextConfig(
            num_hidden_layers=4, layer_types=["full_attention"] + [kind] * 3, sliding_window=1024
        ).save_pretrained(tmp_path / kind)
        flags = "--model", tmp_path / kind, "--sizes", "8GiB", "--host-sizes", 0, "--agents", 12
        result = plan(capsys, *flags, "--duration", 400, "--admission", "off")
        [curve] = result["curves"]
        if kind == "sliding_attention":  # Its windows hold a whole step.
            assert result["scale"] * 2048 < curve["size_tokens"] / 8
        assert (curve["size_bytes"], curve["size_tokens"]) == (2**33, 2**33 // (4 * 4 * 512 * 2))
        hits.append(curve["points"][0]["hit_rate"])
    assert hits[0] + 0.2 < hits[1]


def test_the_text_has_the_figures_the_answer_and_the_assumed_costs(capsys):
    flags = *QUICK, "--agents", "2,40", "--host-sizes", 0, "--latency-target", 100, "--step-ms", 9
    few, _ = points(capsys, *flags)
    lines = run(capsys, "--closed-loop", *flags)[1].splitlines()
    rate = f"{few['turns_per_s']:.3f}"
    assert lines[1].split()[:5] == ["2M", "none", "2", rate, f"{few['hit_rate']:.1%}"]
    assert lines[4:] == [
        "With a p99 latency of at most 100 s:",
        f"  pool 2M, host none: 2 agents at {rate} turns/s, but not 40.",
        "",
        "These costs are assumed, and were not measured on any GPU:",
        "  --computed-token-us 50 --context-token-ns 10 --loaded-token-us 2",
    ]


def test_a_target_that_nobody_meets_is_said_and_drawn(log, tmp_path, capsys):
    image = pytest.importorskip("matplotlib.image")
    flags = "--sizes", "20k", "--host-sizes", 0, "--latency-target", 0.01, "--duration", 30
    out = run(capsys, log, "--closed-loop", *flags, "--plot", tmp_path / "curve.png")[1]
    assert "the target is missed even with 1 agent." in out
    pixels = image.imread(tmp_path / "curve.png")
    assert (pixels[..., 0] != pixels[..., 2]).sum() > 1000


def test_turns_that_the_pool_cannot_hold_are_left_out_and_counted(log, capsys):
    flags = "--sizes", 800, "--agents", 2, "--duration", 30, "--scale", 8
    status, _, err = run(capsys, log, "--closed-loop", *flags)
    assert status == 0
    assert "Left out 1 of 2 turns" in err
    assert "A scale above 1 can distort" in err


@pytest.mark.parametrize(("size", "cause"), [("1M", "no attention layer"), ("1GiB", "take none")])
def test_a_model_without_attention_is_refused(size, cause, tmp_path, capsys):
    transformers.MambaConfig(num_hidden_layers=1, hidden_size=16).save_pretrained(tmp_path)
    assert cause in run(capsys, "--closed-loop", "--model", tmp_path, "--sizes", size)[2]


def test_a_log_without_conversations_is_refused(log, capsys):
    log.write_text(json_lines(["Name a river.", "Name a mountain."]))
    status, out, err = run(capsys, log, "--closed-loop")
    assert (status, out) == (1, "")
    assert "has no conversations" in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "give a TRACE, or --closed-loop"),
        ("LOG --agents 4", "--agents needs --closed-loop"),
        ("LOG --seed 0", "--seed needs --closed-loop"),
        ("LOG --closed-loop --turns 3", "--turns is for generated agents"),
        ("LOG --closed-loop --time-unit s", "needs requests that have times"),
        ("LOG --closed-loop --time-unit s --pause 1", "which --pause replaces"),
        ("LOG --closed-loop --sizes 512", "every conversation begins with more than"),
        ("--closed-loop --trace-block-tokens 512", "--trace-block-tokens needs a TRACE"),
        ("--closed-loop --agents 4,many", "not 'many'"),
        ("--closed-loop --agents 0", "1 to 10000, not 0"),
        ("--closed-loop --host-sizes 40GiB", "needs --model"),
        ("--closed-loop --host-sizes 10", "host tier of 10 tokens is too small"),
        ("--closed-loop --admission maybe", "not 'maybe'"),
        ("--closed-loop --workload robots", "not 'robots'"),
        ("--closed-loop --step-ms 0", "--step-ms must be"),
        ("--closed-loop --pause nan", "--pause must be finite"),
        ("--closed-loop --sizes 100 --scale 1024", "pool of 100 tokens is too small"),
        ("--closed-loop --sizes 9999999M", "too many to simulate"),
        ("--closed-loop --duration 10", "at least twice the latency target"),
    ],
)
def test_a_mistake_is_named(flags, cause, log, capsys):
    status, out, err = run(capsys, *(log if flag == "LOG" else flag for flag in flags.split()))
    assert (status, out) == (1, "")
    assert re.match(f"kvgrove: .*{cause}", err.splitlines()[-1])
