"""A user's script, which is interrupted, forks, and ends without closing its `LLM`."""

import os
import signal
import sys
import threading
import time
import warnings

import pytest

import kvgrove as kg
from tests.llm.support import answers, new_llm
from tests.support import Checksum, greedy, span


def has_forked():
    """Return true in a child, and false in the parent once that child has exited well."""
    with warnings.catch_warnings(action="ignore"):  # Python warns of a fork among threads.
        child = os.fork()
    signal.alarm(120)
    assert not child or os.waitpid(child, 0)[1] == 0
    return not child


def ask_for_an_interrupt(step):
    if model.calls == 10:
        print("interrupt me", flush=True)
        while llm.stats().running:  # The step stays in flight until the requests are cancelled.
            time.sleep(0.01)
        time.sleep(0.4)  # It lasts longer than a cancelled request waits.


def ask_after_the_main_thread(own):
    threading.main_thread().join()
    assert answers(own.generate([[1]], greedy(2), progress=False)) == [model.expected([1], 2)]
    print("a late thread was answered", flush=True)


signal.signal(signal.SIGINT, signal.default_int_handler)
(model := Checksum(hook=ask_for_an_interrupt)).model_id = "checksum"
llm = new_llm(model, max_batch_size=2)

if has_forked():
    with pytest.raises(kg.EngineClosedError, match="forked"):
        llm.generate([[1]])
    llm.close()
    threading.Thread(target=ask_after_the_main_thread, args=[new_llm(model)]).start()
    sys.exit()

prompts = [[token] for token in range(30)]
expected = [model.expected(prompt, 3) for prompt in prompts]
with pytest.raises(KeyboardInterrupt):
    llm.generate(prompts, greedy(3), progress=False)
assert llm.cache.stats().live_blocks == 0
results = llm.partial_results
missing = [index for index, result in enumerate(results) if result is None]
assert len(missing) == 24
rest = llm.generate([prompts[index] for index in missing], greedy(3), progress=False)
for index, result in zip(missing, rest, strict=True):
    results[index] = result
assert answers(results) == expected

stored = new_llm(model, stores=[kg.DiskStore(sys.argv[1])])
stored.generate([span(0, 48)], greedy(1), progress=False)
