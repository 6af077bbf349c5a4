"""An `LLM` among loops, threads and signals, and the ways in which it ends."""

import copy
import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvgrove as kg
from tests.llm.support import answers, new_llm
from tests.support import Checksum, greedy, span, until

MODEL = Checksum()


async def test_it_works_where_a_loop_is_running():
    with new_llm(MODEL) as llm:
        assert answers(llm.generate([[1, 2]], greedy(3))) == [MODEL.expected([1, 2], 3)]


def test_threads_get_their_own_answers_around_pauses():
    def ask(first):
        prompts = [span(first, first + length) for length in range(8)]
        with llm.paused(release_memory=bool(first % 2)):
            pass
        results = llm.generate(prompts, greedy(4))
        assert answers(results) == [MODEL.expected(prompt, 4) for prompt in prompts]

    with new_llm(MODEL, 128) as llm, ThreadPoolExecutor(4) as threads:
        list(threads.map(ask, range(12)))
        assert llm.cache.stats().live_blocks == 0


async def test_a_pause_refuses_its_own_thread_and_holds_up_the_others():
    with ThreadPoolExecutor(1) as threads, new_llm(MODEL) as llm:
        with llm.paused():
            with llm.paused():
                other = threads.submit(llm.generate, [[1]], greedy(2))
            for call in llm.generate, llm.score, llm.score_batch:
                with pytest.raises(kg.KVGroveError, match="inside `paused`"):
                    call([[1]], [[[1]]])
            await until(lambda: llm.stats().waiting)
            assert llm.stats().steps == 0
        assert answers(other.result(60)) == [MODEL.expected([1], 2)]


@pytest.mark.parametrize("release_memory", [False, True])
async def test_closing_fails_the_calls_under_way_and_all_later_ones(release_memory, caplog):
    with ThreadPoolExecutor(1) as threads, new_llm(MODEL) as llm, llm.paused(release_memory):
        other = threads.submit(llm.generate, [[1]] * 3, greedy(2), return_exceptions=True)
        await until(lambda: llm.stats().waiting)
        llm.close()
        assert isinstance(other.exception(60), kg.EngineClosedError)
    for call in lambda: llm.generate([]), lambda: llm.unload_adapter("a"), llm.paused().__enter__:
        with pytest.raises(kg.EngineClosedError):
            call()
    assert llm.cache.stats().live_blocks == 0
    assert not caplog.records


def test_a_call_from_a_logits_processor_raises():
    with new_llm(MODEL) as llm:
        decoding = greedy(1, logits_processors=[lambda *_: llm.generate([[1]])])
        with pytest.raises(kg.LogitsProcessorError, match="code that it runs"):
            llm.generate([[1]], decoding)


def test_it_is_not_copied():
    with new_llm(MODEL) as llm, pytest.raises(kg.ArgumentTypeError):
        copy.copy(llm)


def test_dropping_it_frees_its_threads_and_its_model():
    before, model = set(threading.enumerate()), Checksum()
    llm, is_alive = new_llm(model), weakref.ref(model)
    results = llm.generate([[1], []], greedy(1), return_exceptions=True)
    threads = set(threading.enumerate()) - before
    del llm, model
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()
    gc.collect()
    assert is_alive() is None
    assert len(results) == 2


def test_a_script_survives_ctrl_c_and_a_fork_and_may_forget_to_close(pytestconfig, tmp_path):
    command = [sys.executable, "-W", "error", "-m", "tests.llm.script", tmp_path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, **pipes) as script:
        try:
            lines = []
            for line in script.stdout:
                lines.append(line.strip())
                if line == "interrupt me\n":
                    script.send_signal(signal.SIGINT)
            assert (script.stderr.read(), script.wait(60)) == ("", 0)
        finally:
            script.kill()
    assert lines == ["a late thread was answered", "interrupt me"]
    (model := Checksum()).model_id = "checksum"
    with new_llm(model, stores=[kg.DiskStore(tmp_path)]) as llm:
        assert llm.generate([span(0, 48)], greedy(1))[0].cached_tokens == 48
