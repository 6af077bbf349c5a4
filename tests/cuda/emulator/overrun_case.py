"""A planted fault, which must end the process. test_emulator.py runs it."""

import torch

from tests.kernels.scenes import Scene, Shape, check


def test_a_decode_that_reads_before_the_pool(plant):
    kernels = plant("decode.cu", "args.pool + places[n].key", "args.pool - 64")
    check(kernels, torch.device("cpu"), Scene(1).sequence(3), Shape(1, 1))
