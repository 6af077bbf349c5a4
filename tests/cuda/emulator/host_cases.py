"""The launcher and the self-check, as the emulated driver sees them. test_emulator.py runs this."""

import asyncio
import ctypes
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from kvgrove import Engine, SchedulerConfig
from kvgrove.errors import DeviceError, EngineClosedError, ModelError
from kvgrove.kernels.cuda import backend, compiler, driver
from kvgrove.kernels.cuda.backend import CudaKernels, CudaMover
from kvgrove.kernels.cuda.driver import Gpu
from kvgrove.kernels.cuda.programs import PAGES, WRITE_SLOTS, WriteArguments
from kvgrove.serve.service import Service
from kvgrove.storage import host, pool
from kvgrove.storage.host import CpuCopier
from kvgrove.storage.memory import allocate_pinned
from tests.cuda.emulator import graphs
from tests.cuda.emulator.plugin import Stream
from tests.cuda.test_backend import assert_every_code_is_decoded
from tests.kernels.conftest import long_run
from tests.kernels.planes import random_bytes, random_planes
from tests.kernels.scenes import Scene, Shape, check
from tests.support import Checksum, greedy, new_engine, small_cache
from tests.tiny import stock_greedy, tiny_model

CPU = torch.device("cpu")


def test_the_device_is_read_from_the_driver(emulated_gpu):
    assert (emulated_gpu.architecture, emulated_gpu.multiprocessors) == ("sm_90", 132)
    with pytest.raises(DeviceError, match="cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"):
        Gpu(torch.device("cuda", 7))


def test_a_step_uploads_each_table_once_and_follows_the_current_stream(
    emulated_gpu, emulated_driver, monkeypatch
):
    scene = Scene().sequence(200).sequence(9, 4).beams(1, [2, 2])
    check(CudaKernels, CPU, scene)
    layer, uploads = scene.layer(Shape(), torch.float32, CPU), []
    upload = emulated_gpu.upload

    def spy(**arrays):
        uploads.append(upload(**arrays))
        return uploads[-1]

    monkeypatch.setattr(emulated_gpu, "upload", spy)
    emulated_driver.emulator_last_stream.restype = ctypes.c_size_t
    first, second = Stream(0x7F00_0000_1000), Stream(0x7F00_0000_2000)

    monkeypatch.setattr(emulated_gpu.streams, "current", first)
    step = CudaKernels([layer.pages]).plan(scene.rows())
    step.write(0, layer.k, layer.v)
    assert emulated_driver.emulator_last_stream() == first.cuda_stream

    monkeypatch.setattr(emulated_gpu.streams, "current", second)
    step.write(0, layer.k, layer.v)
    for _ in range(2):
        layer.assert_attention(step.attend(0, layer.q, 0.25, None), 0.25)
    assert emulated_driver.emulator_last_stream() == second.cuda_stream
    assert (first.waited_for, set(second.waited_for)) == ([], {first})
    assert [sent.buffer.streams for sent in uploads] == [[second], []]
    assert emulated_driver.emulator_context_depth() == 0


def test_the_default_stream_is_named_since_0_can_mean_the_threads_own(emulated_driver):
    check(CudaKernels, CPU, Scene().sequence(9, 4))
    assert emulated_driver.emulator_last_stream() == 1  # CU_STREAM_LEGACY, in cuda.h.


def test_each_stream_waits_for_the_last_that_touched_the_pool(emulated_gpu, monkeypatch):
    scene = Scene().sequence(20, 4)
    check(CudaKernels, CPU, scene)
    layer, pairs = scene.layer(Shape(), torch.float32, CPU), np.array([[1, 0]])
    zeroing, loop, worker, side = map(Stream, (0x1000, 0x2000, 0x3000, 0x4000))

    def switch_to(stream):
        monkeypatch.setattr(emulated_gpu.streams, "current", stream)

    switch_to(zeroing)
    kernels = CudaKernels([layer.pages])
    plane = layer.pages.data.view(torch.uint8)
    mover = CudaMover([plane])
    switch_to(loop)
    mover.copy_blocks(pairs)
    switch_to(worker)
    step = kernels.plan(scene.rows())
    step.write(0, layer.k, layer.v)
    step.attend(0, layer.q, 0.25, None)
    switch_to(loop)
    kernels.copy_slots(pairs)
    switch_to(side)  # Transfers neither wait nor are waited for.
    rows = plane[:1].clone()
    mover.pack(pairs, rows)
    mover.unpack(pairs, rows)
    switch_to(worker)
    step.attend(0, layer.q, 0.25, None)
    assert zeroing.waited_for == side.waited_for == []
    assert loop.waited_for == [zeroing, worker]
    assert worker.waited_for == [loop, loop]
    assert set(loop.kept) == set(worker.kept) == {layer.pages.data.data_ptr()}


def test_a_frame_is_filled_only_behind_the_kernels_that_read_it(emulated_gpu, monkeypatch):
    graphs.install(monkeypatch)
    first, second = Stream(0x1000), Stream(0x2000)
    monkeypatch.setattr(emulated_gpu.streams, "current", first)
    cache = small_cache(4, 4, CPU)
    with cache.open([1]) as seq:
        with cache.prepare([seq], pad_to=2) as step:
            step.write(0, *torch.ones(2, 2, 1, 8, dtype=cache.dtype))
        monkeypatch.setattr(emulated_gpu.streams, "current", second)
        with cache.prepare([seq], pad_to=2):
            assert (first.waited_for, second.waited_for) == ([], [first])


def test_transfers_wait_for_a_step_that_ran_on_another_stream_than_its_commit(
    emulated_gpu, monkeypatch
):
    """An event covers the work of its own stream, and of those that this stream has waited for."""
    fenced = []

    class Copier(CpuCopier):
        def fence(self):
            stream = emulated_gpu.current_stream()
            fenced.extend([stream, *stream.waited_for])

    graphs.install(monkeypatch)
    monkeypatch.setattr(host, "copier_for", lambda mover, _, size: Copier(mover, size))
    main, side = Stream(0x1000), Stream(0x2000)
    monkeypatch.setattr(emulated_gpu.streams, "current", main)
    cache = small_cache(4, 4, CPU, host_bytes=1024)
    with cache.open([1, 2]) as seq, cache.prepare([seq]) as step:
        with mock.patch.object(emulated_gpu.streams, "current", side):
            step.attend(0, *torch.ones(3, 2, 1, 8, dtype=cache.dtype))
        assert side not in fenced
        step.commit([3])
        assert side in fenced


def test_a_refused_launch_raises_and_restores_the_context(emulated_gpu, emulated_driver):
    library, upload = emulated_gpu.load(PAGES), emulated_gpu.upload()
    with pytest.raises(DeviceError, match="cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE"):
        emulated_gpu.launch(library, {WRITE_SLOTS: 2**31}, WriteArguments(), upload)
    assert emulated_driver.emulator_context_depth() == 0


def test_a_transfer_of_all_planes_is_one_launch(emulated_gpu):
    mover = CudaMover(random_planes((100_000, 3, 64), 4, CPU))
    with mock.patch.object(emulated_gpu, "launch") as launch:
        mover.pack(np.array([[1, 0], [3, 1]]), random_bytes(2, mover.row_bytes, CPU))
    launch.assert_called_once()


def test_moving_slots_in_all_layers_is_one_launch(emulated_gpu):
    scene = Scene().sequence(20)
    kernels = CudaKernels([scene.layer(Shape(), torch.float32, CPU).pages for _ in range(3)])
    with mock.patch.object(emulated_gpu, "launch") as launch:
        kernels.move_slots(np.array([[2, 1], [3, 2], [9, 8]]), np.array([0, 2, 3]))
    launch.assert_called_once()


class TestPinnedMemory:
    COPIES = Stream(0x5000)
    ILLEGAL_ADDRESS = 700

    @pytest.fixture(autouse=True)
    def _left_clean(self, emulated_gpu, emulated_driver, monkeypatch):
        monkeypatch.setattr(driver, "open_gpu", lambda _: emulated_gpu)
        yield
        assert emulated_driver.emulator_pinned_bytes() == 0
        assert emulated_driver.emulator_context_depth() == 0
        assert emulated_driver.emulator_capture_mode() == 0

    def test_it_is_registered_until_its_last_view_and_its_copies_end(self, emulated_driver):
        view = allocate_pinned(12_345, self.COPIES, "a test")[5:]
        assert emulated_driver.emulator_pinned_bytes() == 12_345
        with pytest.raises(DeviceError, match=r"2,000,000 page-locked bytes for more: .*OUT_OF_"):
            allocate_pinned(2_000_000, self.COPIES, "more")
        assert view.fill_(1).sum() == 12_340
        del view
        assert emulated_driver.emulator_last_synchronized() == self.COPIES.cuda_stream

    def test_it_comes_and_goes_without_breaking_another_threads_capture(self, emulated_driver):
        emulated_driver.emulator_begin_capture()
        allocate_pinned(100, self.COPIES, "a test")
        assert emulated_driver.emulator_end_capture() & 1

    def test_it_outlasts_a_capture_on_the_thread_that_drops_it(self, emulated_gpu, emulated_driver):
        rows = allocate_pinned(100, self.COPIES, "a test")
        with graphs.Graph().capturing():
            del rows
            assert emulated_driver.emulator_pinned_bytes() == 100
        emulated_gpu.upload()

    def test_it_stays_mapped_while_the_driver_refuses(self, emulated_gpu, emulated_driver):
        rows = allocate_pinned(100, self.COPIES, "a test").fill_(7)
        address = rows.data_ptr()
        emulated_driver.emulator_set_fault(self.ILLEGAL_ADDRESS)
        del rows
        emulated_driver.emulator_set_fault(0)
        assert emulated_driver.emulator_pinned_bytes() == 100
        assert ctypes.string_at(address, 2) == b"\7\7"
        emulated_gpu.upload()


def test_a_fault_in_a_self_check_is_reported_and_nothing_else_is_tried(new_gpu, emulated_driver):
    device = new_gpu()
    check(CudaKernels, CPU, Scene().sequence(1))

    def fault(*_):
        emulated_driver.emulator_set_fault(TestPinnedMemory.ILLEGAL_ADDRESS)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")  # As torch does.

    try:
        with (
            mock.patch.object(backend, "check_attention", side_effect=fault) as attempts,
            pytest.raises(DeviceError, match=r"only a new process.*ILLEGAL_ADDRESS"),
        ):
            check(CudaKernels, CPU, Scene().sequence(1), dtype=torch.float16)
    finally:
        emulated_driver.emulator_set_fault(0)
    assert attempts.call_count == 1
    device.require_alive()


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_fault_closes_the_engine_and_another_error_does_not(
    emulated_gpu, emulated_driver, monkeypatch, overlap
):
    def misbehave(step):
        if step.metadata.tokens.tolist() == [13, 13]:
            raise RuntimeError("CUDA out of memory")
        if step.metadata.seq_lens.max() == 9:
            emulated_driver.emulator_set_fault(TestPinnedMemory.ILLEGAL_ADDRESS)

    graphs.install(monkeypatch)
    monkeypatch.setattr(pool, "require_alive", lambda _: emulated_gpu.require_alive())
    engine = new_engine(Checksum(hook=misbehave), overlap=overlap, max_batch_size=2)
    service = Service(engine, "model")
    try:
        async with engine:
            with pytest.raises(ModelError, match="out of memory"):
                await engine.generate([13, 13], greedy(2))
            assert await service.is_healthy()

            calls = [engine.generate([token] * 6, greedy(8)) for token in range(3)]
            for error in await asyncio.gather(*calls, return_exceptions=True):
                assert isinstance(error, EngineClosedError)
                assert "only a new process" in str(error)
                assert "ILLEGAL_ADDRESS" in str(error)
            assert not engine.is_running
            assert not await service.is_healthy()
    finally:
        emulated_driver.emulator_set_fault(0)
    assert engine.cache.stats().live_blocks == 0


async def test_a_default_engine_captures_and_answers_after_its_trial(monkeypatch, caplog):
    graphs.install(monkeypatch)
    monkeypatch.setattr(
        "kvgrove.engine.engine.needs_trial", lambda config, _: config.max_bytes is None
    )
    monkeypatch.setattr("kvgrove.models.gpu_fused.runs_on", lambda _: True)
    monkeypatch.setattr("kvgrove.engine.memory_profile._MIN_MARGIN_BYTES", 0)
    monkeypatch.setattr("kvgrove.engine.memory_profile.free_bytes", lambda _: 1 << 20)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 19, 1 << 20))
    stock, scheduler = tiny_model("llama", num_hidden_layers=1), SchedulerConfig(max_step_tokens=2)
    async with Engine.from_pretrained(stock, scheduler=scheduler) as engine:
        assert 0.9 * 2**19 < engine.cache.config.max_bytes < 2**19
        result = await engine.generate([5, 6, 7], greedy(3))
    assert result.outputs[0].token_ids == stock_greedy(stock, [5, 6, 7], 3)
    assert not [record for record in caplog.records if record.name.startswith("kvgrove")]


def test_fp8_is_decoded_without_the_instruction_of_sm_89(new_gpu):
    new_gpu().architecture = "sm_80"
    assert_every_code_is_decoded(CudaKernels, CPU)


def test_a_shape_is_loaded_and_checked_once(emulated_gpu):
    check(CudaKernels, CPU, Scene().sequence(3))
    with mock.patch.object(emulated_gpu, "load") as load:
        check(CudaKernels, CPU, Scene().sequence(5, 2))
    load.assert_not_called()


FAULTS = {
    "copy": ("slots.cuh", "values + offset * layer.value_bytes", "values"),
    "move": ("pages.cu", "pair[1] * piece.to_stride_bytes", "pair[0] * piece.to_stride_bytes"),
    "causal mask": ("tiles.cuh", "position < end", "position <= end"),
    "NaN": ("tiled.cu", "min(TILE, end - begin)", "min(TILE, end - begin + 1)"),
    "barrier": ("tiled.cu", "__syncthreads();  // Q and K", "//"),
    "indirection": ("attention.cuh", "position >= beam_start", "position > beam_start"),
    "branch": ("attention.cuh", "args.listed_places[index]", "args.listed_places[task.begin]"),
    "fixed grid": ("merge.cu", "if (begin == end) return;", ""),
    "softcap": ("attention.cuh", "args.softcap != 0", "args.softcap < 0"),
    "stride": ("attention.cuh", "* args.block_stride", "* (vectors * (KEY_DIM + VALUE_DIM))"),
    "sinks": ("attention.cuh", "args.sinks[head] * LOG2_E", "args.sinks[head]"),
}
WINDOWED_FP8_LATENT = Shape(4, 1, 24, 16, window=9, is_latent=True, scales=(0.5, 1.0), gap=2)
WINDOWED_FP8_LATENT_FAULTS = {
    "window": ("tiles.cuh", "position >= window_begin", "position + 1 >= window_begin"),
    "sink tokens": ("attention.cuh", "position < args.sink", "position + 1 < args.sink"),
    "ties": ("fp8.cuh", " - 1 + (code >> EXTRA_FRACTION & 1)", ""),
    "scale": ("attention.cuh", "args.value_scale /", "1 /"),
    "barrier": ("latent.cu", "__syncthreads();  // The batch", "//"),
}


def with_long_ones(faults, *usual):
    """Each fault takes a build of its own, so only a few are planted in every run."""
    assert set(usual) <= set(faults)
    return [pytest.param(name, marks=() if name in usual else long_run) for name in faults]


@pytest.mark.parametrize("fault", with_long_ones(FAULTS, "copy", "indirection"))
def test_the_self_check_refuses_a_wrong_kernel(plant, fault):
    with pytest.raises(DeviceError, match="failed their self-check"):
        check(plant(*FAULTS[fault]), CPU, Scene().sequence(1))


@pytest.mark.parametrize("fault", with_long_ones(WINDOWED_FP8_LATENT_FAULTS, "window"))
def test_the_self_check_covers_windows_fp8_and_latents(plant, fault):
    kernels = plant(*WINDOWED_FP8_LATENT_FAULTS[fault])
    with pytest.raises(DeviceError, match="failed their self-check"):
        check(kernels, CPU, Scene().sequence(1), WINDOWED_FP8_LATENT, torch.bfloat16)


TENSOR_CORE_FAULTS = {
    "syntax": ("mma.cu", "namespace mma {", "namespace mma {{"),
    "fragments": ("mma.cu", "w[b], v[0], v[1]", "w[b], v[1], v[0]"),
    "last warp": ("mma.cu", "warps_first_query() < work.num_queries", "thread < 3 * WARP"),
    "wait": ("mma.cu", "finish_copies();\n    __syncthreads();  // K", "__syncthreads();  // K"),
    "NaN": ("mma.cu", "min(begin + thread, end - 1)", "min(begin + thread, end)"),
    "decode wait": (
        "decode_mma.cu",
        "finish_older_copies();\n    __syncwarp();  // K",
        "__syncwarp();  // K",
    ),
    "decode prefetch": ("decode_mma.cu", "own_place(run + STRIDE)", "own_place(run)"),
    "decode warp barrier": ("decode_mma.cu", "__syncwarp();  // V has", "//"),
    "decode fragments": (
        "decode_mma.cu",
        "below, right[n], right[n + 1]",
        "below, right[n + 1], right[n]",
    ),
    "decode mask": ("decode_mma.cu", ">= num_seen", "> num_seen"),
}


@pytest.mark.parametrize("fault", with_long_ones(TENSOR_CORE_FAULTS, "fragments", "decode wait"))
def test_the_plain_kernel_takes_over_from_wrong_tensor_cores(plant, fault):
    kernels, scene = plant(*TENSOR_CORE_FAULTS[fault]), Scene().sequence(70, 66)
    reason = "do not compile" if fault == "syntax" else "failed their self-check"
    with pytest.warns(RuntimeWarning, match=f"without tensor cores.*{reason}"):
        check(kernels, CPU, scene, dtype=torch.bfloat16)
    check(kernels, CPU, scene, dtype=torch.bfloat16)  # It warns once.


def deterministic(kernels):
    return lambda pages, dtype: kernels([replace(p, is_deterministic=True) for p in pages], dtype)


ORDER_FAULTS = {
    "unaligned tiles": ("tiles.cuh", " / SIZE * SIZE", ""),
    "scale by row": ("mma.cu", "sums[i] *= shrink", "sums[i] *= shrink + threadIdx.x * 2e-5f"),
}


@pytest.mark.parametrize("fault", with_long_ones(ORDER_FAULTS, "unaligned tiles"))
def test_the_self_check_refuses_a_kernel_whose_bits_depend_on_the_step(plant, fault):
    """These kernels are right up to rounding. No other takes over, since its bits would differ."""
    kernels = deterministic(plant(*ORDER_FAULTS[fault]))
    with pytest.raises(DeviceError, match="different bits"):
        check(kernels, CPU, Scene().sequence(1), Shape(window=9), torch.bfloat16)


@long_run
def test_deterministic_attention_does_without_tensor_cores_before_sm_80(new_gpu):
    device = new_gpu()
    device.architecture = "sm_75"
    with mock.patch.object(device, "launch", wraps=device.launch) as launch:
        check(deterministic(CudaKernels), CPU, Scene().sequence(9, 4), dtype=torch.float16)
    assert set(launch.call_args.args[0]) == {"attend_tiled"}


def test_the_arithmetic_names_what_decides_the_bits(emulated_gpu, monkeypatch):
    kernels = CudaKernels([Scene().sequence(1).layer(Shape(), torch.float32, CPU).pages])
    names = {kernels.arithmetic}
    kernels.multiprocessors = 1
    assert kernels.arithmetic in names
    monkeypatch.setattr(emulated_gpu, "architecture", "sm_100")
    names.add(kernels.arithmetic)
    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", lambda: (0, 99, 0))
    assert len(names | {kernels.arithmetic}) == 3


def test_a_fault_in_both_programs_raises_and_does_not_warn(plant):
    kernels = plant("merge.cu", "part < end", "part < end - 1")
    with pytest.raises(DeviceError, match="failed their self-check"):
        check(kernels, CPU, Scene().sequence(1), dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("dtype", "max_shared_bytes", "kernels"),
    [
        (torch.bfloat16, 48 << 10, {"attend_mma", "attend_decode_mma"}),
        (torch.bfloat16, 1 << 10, {"attend_tiled", "attend_decode"}),
        (torch.float32, 48 << 10, {"attend_tiled", "attend_decode"}),
    ],
)
def test_which_kernels_take_prefills_shared_prefixes_and_decodes(
    new_gpu, dtype, max_shared_bytes, kernels
):
    device = new_gpu()
    device.max_shared_bytes = max_shared_bytes
    for scene in Scene().sequence(9, 4).sequence(2), Scene().forks(1, [1] * 16):
        with mock.patch.object(device, "launch", wraps=device.launch) as launch:
            check(CudaKernels, CPU, scene, dtype=dtype)
        assert kernels <= {
            kernel.name for kernel, blocks in launch.call_args.args[1].items() if blocks
        }


def test_the_self_check_runs_the_very_program_that_the_pool_uses(emulated_gpu):
    with mock.patch.object(emulated_gpu, "launch", wraps=emulated_gpu.launch) as launch:
        check(CudaKernels, CPU, Scene().sequence(1), WINDOWED_FP8_LATENT, torch.bfloat16)
    *_, last = libraries = [call.args[0] for call in launch.call_args_list]
    assert [library for library in libraries if "attend_latent" in library] == [last] * 5
