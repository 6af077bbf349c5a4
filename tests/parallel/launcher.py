"""Run under torchrun: rank 0 runs pytest, and every engine that it makes joins the other ranks."""

import os
import sys

import pytest

import kvgrove as kg

if os.environ["RANK"] == "0":
    sys.exit(pytest.main(sys.argv[1:]))
kg.LLM.from_pretrained("only rank 0 reads this", tensor_parallel_size=int(os.environ["WORLD_SIZE"]))
raise AssertionError("only rank 0 runs the rest of a script")
