"""The cases of tensor parallelism that start many processes, or wait for a deadline."""

import gc
import os
import signal
import subprocess

import pytest
import torch
import torch.distributed as dist

import kvgrove as kg
from tests.parallel import support
from tests.parallel.support import Ranks, has_ended, new_llm, process_id, tokens_of
from tests.support import greedy
from tests.tiny import stock_greedy, tiny_model


@pytest.mark.parametrize(
    ("file", "size"), [("on_ranks.py", 2), ("on_ranks.py", 4), ("every_family.py", 2)]
)
def test_under_torchrun(file, size):
    support.pytest_under_torchrun(size, f"tests/parallel/{file}")


@pytest.mark.parametrize("fault", ["stopped while idle", "stopped in a step", "stuck in a step"])
def test_a_rank_that_hangs_fails_the_engine(fault):
    with new_llm(tiny_model("llama"), connector=(ranks := Ranks()), distributed_timeout_s=3) as llm:
        pid = ranks.run(process_id)[1]
        if fault == "stuck in a step":
            ranks.run(support.hang, 1)
        else:
            os.kill(pid, signal.SIGSTOP)
        if fault == "stopped while idle":
            assert has_ended(pid)
        with pytest.raises(kg.EngineClosedError, match=r"rank 1 .* has not answered within 3 s"):
            llm.generate([[1, 2, 3]], greedy(5), progress=False)
    assert has_ended(pid, 0)


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP, None])
def test_no_rank_outlives_rank_0_or_runs_its_script(end):
    with support.python("tests/parallel/script.py", stdin=subprocess.PIPE) as script:
        try:
            assert script.stdout.readline() == "started\n"
            first, other = map(int, script.stdout.readline().split())
            assert first == script.pid
            if end is None:
                assert (script.communicate("\n", timeout=60)[0], script.returncode) == ("", 0)
            else:
                script.send_signal(end)
            assert has_ended(other)
        finally:
            script.kill()


def test_a_trainers_process_group_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model, group = tiny_model("llama"), dist.group.WORLD
        trained = torch.nn.parallel.DistributedDataParallel(model)
        with new_llm(trained, connector=(ranks := Ranks())) as llm:
            pid, tokens = ranks.run(process_id)[1], torch.tensor([[1, 2, 3, 4]])
            trained(input_ids=tokens, labels=tokens).loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            llm.update_weights(trained)
            assert tokens_of(llm, [[1, 2]], greedy(6)) == [[stock_greedy(model, [1, 2], 6)]]
        assert has_ended(pid, 0)
        assert (dist.group.WORLD, dist.get_pg_count()) == (group, 1)
        dist.barrier()
    finally:
        dist.destroy_process_group()


def test_an_engine_that_is_never_entered_ends_its_ranks():
    cache, ranks = kg.CacheConfig(max_tokens=64), Ranks()
    engine = kg.Engine.from_pretrained(
        tiny_model("llama"), tensor_parallel_size=2, cache=cache, connector=ranks
    )
    pid = ranks.run(process_id)[1]
    del engine
    gc.collect()
    assert has_ended(pid, 0)
