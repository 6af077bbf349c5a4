"""A user's script without a main guard. It prints its ranks' process ids, and then waits."""

import sys

from tests.parallel.support import Ranks, new_llm, process_id
from tests.tiny import tiny_model

print("started", flush=True)
llm = new_llm(tiny_model("llama"), connector=(ranks := Ranks()), distributed_timeout_s=3)
print(*ranks.run(process_id), flush=True)
sys.stdin.readline()
