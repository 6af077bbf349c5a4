"""A planted fault, which must end the process. test_emulator.py runs it."""

import torch

from tests.kernels.scenes import Scene, Shape, check


def test_a_decode_that_reads_past_the_last_position(plant):
    kernels = plant("decode.cu", "team, task.end - 1)", "team, task.end)")
    check(kernels, torch.device("cpu"), Scene(1).sequence(3), Shape(1, 1))
