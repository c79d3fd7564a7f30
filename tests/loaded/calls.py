"""Calls of loaded kernels. Only a new process can find the stub, so test_load.py runs these in one."""

import copy
import gc
import json
import os
import sys
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mmatune
from mmatune.runtime import driver
from mmatune.serve import scratch
from mmatune.verify.compare import Reference
from mmatune.verify.operands import random_operands
from tests.kernels import plan_for
from tests.loaded import producer
from tests.loaded.bundles import MMA, WGMMA, bundle_for, released_bundle
from tests.loaded.producer import Array, OldArray, call, element, fill, in_bytes, new_stream, output, put
from tests.stub_driver.options import FOLDER_VARIABLE

FUSED = {"alpha": -0.5, "beta": 2, "bias": True, "relu": True}


@contextmanager
def watching():
    """The driver calls that are made meanwhile."""
    path, entries = Path(os.environ[FOLDER_VARIABLE], "log.jsonl"), []
    start = path.stat().st_size
    yield entries
    entries += map(json.loads, path.read_bytes()[start:].splitlines())


def named(entries, *names):
    return [entry for entry in entries if entry["call"] in names]


@pytest.fixture(scope="module", autouse=True)
def context():
    driver.initialise()
    driver.enter_context(0)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(*arguments, **options):
        return mmatune.load(bundle_for(plan_for(*arguments, **options), tmp_path_factory.mktemp("bundle")))

    return load


@pytest.fixture(scope="module")
def plain(load):
    return load(WGMMA, "24x16x40")


@pytest.fixture(scope="module")
def fused(load):
    return load(MMA, "24x16x40", **FUSED)


@pytest.fixture(scope="module")
def split(load):
    """It has a repacking launch, packed copies and a workspace."""
    return load(f"{MMA} split_k=2", "9x8x67")


class Case:
    def __init__(self, kernel, seed=0, kind=Array):
        self.kernel, self.problem = kernel, kernel.problem
        self.values = random_operands(self.problem, seed)
        self.arrays = {name: put(self.problem, name, each, kind) for name, each in self.values.items()}
        self.arrays["out"] = put(self.problem, "c", kind=kind)
        vars(self).update(self.arrays)

    def run(self, **changes):
        return self.kernel(**self.arrays | changes)

    def refill(self, seed, *where):
        self.values = random_operands(self.problem, seed)
        for name, each in self.values.items():
            fill(self.arrays[name], self.problem, name, each, *where)

    def check(self, out=None, stream=1):
        for product, got in enumerate(output(self.problem, out or self.out, stream)):
            comparison = Reference.of(self.problem, self.values, product).compare(got)
            assert comparison.ok, comparison.detail

    def is_untouched(self):
        return np.isnan(output(self.problem, self.out).astype(float)).all()


# Values


def test_the_product_is_numpys_and_every_capsule_is_deleted(plain):
    case = Case(plain)
    assert plain(case.a, case.b, case.out) is case.out
    assert not producer.exported
    a, b = (case.values[name].astype(float) for name in "ab")
    np.testing.assert_allclose(output(plain.problem, case.out).astype(float), a @ b, rtol=2**-8, atol=1e-4)


FP8 = "family=mma instr=16x8x32 tile=16x16x128 warps=1x1 stages=2 promote_k=128"
NIBBLES = "family=mma instr=8x8x32 tile=8x8x64 warps=1x1 swizzle=32 stages=2"
PROBLEMS = {
    "one row": (WGMMA, "1x16x16", "f16", {}),
    "a batch with padding": (WGMMA, "5x9x37", "bf16", {"lda": 40, "ldb": 48, "ldd": 24, "batch": 2, **FUSED}),
    "a column-major A of odd stride": (
        f"{WGMMA} swizzle=32",
        "33x16x24",
        "bf16",
        {"a_layout": "col", "lda": 57, "b_layout": "row"},
    ),
    "a cluster": (f"{WGMMA} cluster=2x1", "70x16x16", "bf16", {}),
    "tensor scales": (FP8, "5x8x32", "e5m2", {"scales": "tensor"}),
    "row scales, transposed": (
        FP8,
        "5x8x33",
        "e4m3",
        {"scales": "row", "batch": 2, "b_layout": "row", "ldb": 99},
    ),
    "block scales": (FP8, "3x130x272", "e4m3", {"scales": "block", "out_dtype": "f32"}),
    "four bits": (NIBBLES, "5x8x33", "s4", {"b_dtype": "u4", "alpha": -3}),
    "tf32": ("family=mma instr=16x8x8 tile=16x8x16 warps=1x1 swizzle=64 stages=2", "5x8x16", "tf32", {}),
    "f64": (
        "family=mma instr=8x8x4 tile=8x8x8 warps=1x1 swizzle=64 stages=2",
        "5x8x8",
        "f64",
        {"alpha": 0.1},
    ),
}


@pytest.mark.parametrize(("settings", "shape", "dtype", "options"), PROBLEMS.values(), ids=PROBLEMS)
def test_each_kind_of_problem(load, settings, shape, dtype, options):
    with load(settings, shape, dtype, **options) as kernel:
        case = Case(kernel)
        case.check(case.run())


def test_four_bit_elements_may_come_as_bytes_but_not_one_to_a_byte(load):
    case = Case(load(NIBBLES, "5x8x33", "s4", b_dtype="u4", alpha=-3))
    case.check(case.run(a=in_bytes(case.a), b=in_bytes(case.b).but(element=(1, 4, 2))))
    with pytest.raises(mmatune.InputError, match="must be packed"):
        case.run(a=case.a.but(flags=producer.PADDED))
    with pytest.raises(mmatune.InputError, match=r"shape \(5, 33\), and the kernel takes \(5, 17\)"):
        case.run(a=case.a.but(element=element("s8")))


def test_a_released_bundle_runs(tmp_path):
    folder = released_bundle(tmp_path / "old")
    cache = Path(os.environ["XDG_CACHE_HOME"], "mmatune")  # where the stub looks for a cubin's PTX
    for suffix in ("ptx", "cubin"):
        (cache / f"released.{suffix}").write_bytes((folder / f"kernel.{suffix}").read_bytes())
    case = Case(mmatune.load(str(folder)))
    case.check(case.run())


def test_old_capsules_null_strides_offsets_and_managed_memory(plain):
    case = Case(plain, kind=OldArray)
    a = case.a.but(data=case.a.data - 6, byte_offset=6, strides=None)
    case.check(case.run(a=a, b=case.b.but(place=(13, 0))))


def test_axes_of_extent_one_may_have_any_stride(load, fused):
    case = Case(load(WGMMA, "1x16x16", "f16"))
    case.check(case.run(a=case.a.but(strides=(1, 1)), out=case.out.but(shape=(1, 1, 16), strides=(7, 0, 1))))
    case = Case(fused)
    case.check(
        case.run(bias=case.bias.but(shape=(16,), strides=(1,)), a=case.a.but(flags=producer.READ_ONLY))
    )


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        (f"{MMA} split_k=2", "17x9x64"),
        (f"{WGMMA} split_k=2 reduce=cluster", "20x16x128"),
        (f"{WGMMA} swap=yes", "20x9x16"),
        ("family=wmma instr=16x16x16 tile=16x16x32 warps=1x1 swizzle=none stages=2", "17x18x32"),
    ],
)
def test_the_addend_may_be_the_output(load, settings, shape):
    case = Case(load(settings, shape, beta=2))
    case.check(case.run(out=case.addend))


def test_the_output_may_be_other_columns_of_an_inputs_matrix(load):
    case = Case(load(MMA, "5x8x16", lda=24, ldd=24))
    whole = driver.allocate(5 * 48)
    a, out = case.a.but(data=whole), case.out.but(data=whole + 32)
    fill(a, case.problem, "a", case.values["a"])
    case.check(case.run(a=a, out=out))
    for start in (16, 48):
        with pytest.raises(mmatune.InputError, match="out overlaps a"):
            case.run(a=a, out=out.but(data=whole + start))


# Refusals


class Unwilling(Array):
    def __dlpack__(self, **_):
        raise BufferError("it is sparse")


class Confused(Array):
    def __dlpack__(self, **_):
        return 7


class Lying(Array):
    def __dlpack_device__(self):
        return 2, 0


REFUSALS = [
    ("a", lambda c: c.a.but(data=c.a.data + 2), "a starts 2 B past a multiple of 16 B"),
    ("b", lambda c: c.b.but(byte_offset=2), "b starts 2 B past"),
    ("out", lambda c: c.out.but(data=c.out.data + 8), "out starts 8 B past"),
    ("bias", lambda c: c.bias.but(data=c.bias.data + 2), "bias starts 2 B past"),
    ("a", lambda c: c.a.but(data=None), "its address is null"),
    ("a", lambda c: c.a.but(element=element("f16")), "a is float16, and the kernel takes bfloat16"),
    ("a", lambda c: c.a.but(element=(4, 16, 2)), "a is bfloat16x2"),
    ("out", lambda c: c.out.but(element=(99, 16, 1)), "out is DLPack type 99"),
    ("a", lambda c: c.a.but(shape=(23, 40)), r"a has the shape \(23, 40\), and the kernel takes \(24, 40\)$"),
    ("a", lambda c: c.a.but(shape=(2, 24, 40), strides=(960, 40, 1)), "a has the shape"),
    ("a", lambda c: c.a.but(shape=(), strides=None), r"a has the shape \(\)"),
    ("a", lambda c: c.a.but(shape=(0, 40), data=None), r"a has the shape \(0, 40\)"),
    ("b", lambda c: c.b.but(shape=(16, 40), strides=(40, 1)), "pass its transposed view"),
    (
        "b",
        lambda c: c.b.but(strides=None),
        r"strides \(16, 1\), and the kernel takes \(1, 40\).* b_layout or ldb",
    ),
    ("a", lambda c: c.a.but(strides=(48, 1)), r"a has the strides \(48, 1\)"),
    ("a", lambda c: c.a.but(strides=(-40, 1)), "a has the strides"),
    ("addend", lambda c: c.addend.but(strides=(0, 1)), "addend has the strides"),
    ("bias", lambda c: c.bias.but(strides=(32, 2)), "bias has the strides"),
    ("a", lambda c: np.zeros((24, 40)), "a is on the CPU, and the kernel is loaded on GPU 0"),
    ("b", lambda c: c.b.but(place=(2, 1)), "b is on GPU 1"),
    ("b", lambda c: c.b.but(place=(3, 0)), "b is on pinned host memory"),
    ("a", lambda c: Lying(c.a.data, c.a.element, c.a.shape, None, place=(1, 0)), "a is on the CPU"),
    ("a", lambda c: [[1.0]], "a is a list; it must be"),
    ("a", lambda c: Unwilling(0, 0, 0, 0), "a cannot be shared through DLPack: it is sparse"),
    ("a", lambda c: Confused(0, 0, 0, 0), "did not give an unused DLPack capsule"),
    ("a", lambda c: c.a.but(major=2), "a comes as DLPack 2"),
    ("out", lambda c: c.out.but(flags=producer.READ_ONLY), "out is read-only"),
    ("out", lambda c: c.out.but(flags=producer.COPIED), "out was copied"),
    ("out", lambda c: c.out.but(data=c.a.data), "out overlaps a"),
    ("out", lambda c: c.out.but(data=c.b.data + 16 * 40 * 2 - 16), "out overlaps b"),
    ("out", lambda c: c.out.but(data=c.addend.data + 32), "out overlaps addend"),
    ("bias", lambda c: c.bias.but(data=c.out.data + 64), "out overlaps bias"),
    ("out", lambda c: None, "pass out="),
    ("bias", lambda c: None, "needs bias"),
    ("scale_a", lambda c: c.a, "scale_a is given, and the kernel for .* takes none"),
    ("stream", lambda c: "default", "it must be a CUDA stream"),
    ("stream", lambda c: -1, "it must be a CUDA stream"),
]


@pytest.mark.parametrize(("name", "bad", "message"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_what_does_not_suit_is_refused_before_any_launch(fused, name, bad, message):
    case = Case(fused)
    with watching() as entries:
        for _ in range(2):  # a refusal is not remembered as an acceptance
            with pytest.raises(mmatune.InputError, match=message):
                case.run(**{name: bad(case)})
    assert not named(entries, "cuLaunchKernelEx")
    case.check(case.run())


def test_refused_capsules_are_deleted_too():
    gc.collect()
    assert not producer.exported


# Streams


def test_a_call_is_queued_on_the_given_stream_behind_the_producers_work(plain):
    case, theirs, ours = Case(plain), new_stream(), new_stream()
    case.refill(1, theirs, False)
    case.a.pending = case.b.pending = theirs
    with watching() as entries:
        case.run(stream=ours)
    assert not [entry for entry in entries if "Synchronize" in entry["call"] or "Alloc" in entry["call"]]
    assert case.a.streams == case.out.streams == [ours]
    assert case.is_untouched()
    case.check(stream=ours)


def test_each_spelling_of_a_stream(plain):
    handle = call("cuStreamCreate", 1)
    number = int(handle)
    protocol = SimpleNamespace(__cuda_stream__=lambda: (0, number))
    spellings = [
        handle,
        np.uint64(number),
        SimpleNamespace(cuda_stream=number),
        SimpleNamespace(ptr=number),
        protocol,
    ]
    case = Case(plain)
    for stream in (*spellings, 0, None):
        case.run(stream=stream)
    assert case.a.streams == [number] * len(spellings) + [1, 1]
    case.check(stream=number)


def test_tensor_maps_are_encoded_once_for_each_address(plain):
    cases = [Case(plain, seed) for seed in (0, 1)]
    with watching() as entries:
        for case in cases * 3:
            case.run()
    assert len(named(entries, "cuTensorMapEncodeTiled")) == 2 * 3
    for case in cases:
        case.check()


def test_each_stream_has_its_own_scratch_memory(split):
    runs = [(Case(split, seed), new_stream()) for seed in (0, 1)]
    with watching() as entries:
        for case, stream in runs * 2:
            case.run(stream=stream)
    assert len(named(entries, "cuMemAlloc")) == 2
    assert [entry["entry"] for entry in named(entries, "cuLaunchKernelEx")] == [
        "mmatune_repack",
        "mmatune_gemm",
    ] * 4
    for case, stream in runs:
        case.check(stream=stream)


def test_the_scratch_memory_of_past_streams_does_not_pile_up(load, monkeypatch):
    monkeypatch.setattr(scratch, "MOST_STREAMS", 2)
    case = Case(load(f"{MMA} split_k=2", "9x8x67"))
    with watching() as entries:
        for _ in range(3):
            case.run(stream=(stream := new_stream()))
        case.check(stream=stream)
    assert [entry["call"] for entry in named(entries, "cuMemAlloc", "cuCtxSynchronize", "cuMemFree")] == [
        *["cuMemAlloc"] * 2, "cuCtxSynchronize", *["cuMemFree"] * 2, "cuMemAlloc",
    ]  # fmt: skip


def test_threads_with_no_context_share_a_kernel_and_a_stream(split):
    cases, left = [Case(split, seed) for seed in (0, 1)], []

    def work(case):
        for _ in range(3):
            case.run()
        left.append(int(call("cuCtxGetCurrent")))

    threads = [threading.Thread(target=work, args=[case]) for case in cases]
    with watching() as entries:
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert left == [0, 0]
    assert [entry["entry"] for entry in named(entries, "cuLaunchKernelEx")] == [
        "mmatune_repack",
        "mmatune_gemm",
    ] * 6
    for case in cases:
        case.check()


def test_a_kernel_keeps_to_the_context_that_it_was_loaded_in(load, plain):
    case, own = Case(plain), call("cuCtxCreate", None, 0, 0)
    try:
        with pytest.raises(mmatune.InputError, match="another context of GPU 0; load it again"):
            case.run()
        with watching() as entries:
            load(WGMMA, "24x16x40")(**case.arrays)
        assert not named(entries, "cuCtxPushCurrent", "cuCtxSetCurrent", "cuDevicePrimaryCtxRetain")
        assert int(call("cuCtxGetCurrent")) == int(own)
    finally:
        call("cuCtxPopCurrent")
    case.check()


def test_the_card_is_the_current_one_or_the_one_that_is_named(tmp_path):
    folder = bundle_for(plan_for(WGMMA, "24x16x40"), tmp_path)
    before = int(call("cuCtxGetCurrent"))
    second = mmatune.load(folder, device=1)
    assert (second.device, int(call("cuCtxGetCurrent"))) == (1, before)
    with pytest.raises(mmatune.InputError, match="a is on GPU 0, and the kernel is loaded on GPU 1"):
        Case(second).run()
    driver.enter_context(1)
    try:
        assert mmatune.load(folder).device == 1
    finally:
        driver.enter_context(0)
    with pytest.raises(mmatune.ToolError, match="there is no GPU 2"):
        mmatune.load(folder, device=2)


# Graphs


def capture(stream, work):
    """In the strictest mode, which is PyTorch's default."""
    call("cuStreamBeginCapture", stream, producer.cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        work()
    finally:
        graph = call("cuStreamEndCapture", stream)
    return call("cuGraphInstantiate", graph, 0)


@pytest.mark.parametrize("settings", [(WGMMA, "24x16x40"), (f"{MMA} split_k=2", "9x8x67")])
def test_the_very_first_call_can_be_captured_and_replayed_on_new_data(load, settings):
    case, other, stream = Case(kernel := load(*settings)), Case(kernel, 1), new_stream()
    case.a.pending = new_stream()  # a wait for it would end the capture
    with watching() as entries:
        graph = capture(stream, lambda: case.run(stream=stream))
    assert not [entry for entry in entries if "error" in entry]
    assert all(entry["captured"] for entry in named(entries, "cuLaunchKernelEx"))
    assert case.is_untouched()
    other.check(other.run(stream=stream), stream)  # the graph does not follow later arguments
    del kernel, case.kernel, other
    gc.collect()
    for seed in (0, 1):
        case.refill(seed)
        call("cuGraphLaunch", graph, elsewhere := new_stream())
        case.check(stream=elsewhere)


def test_each_graph_has_its_own_scratch_memory(split):
    case, stream = Case(split), new_stream()
    case.run(stream=stream)
    with watching() as entries:
        for _ in range(2):
            capture(stream, lambda: [case.run(stream=stream) for _ in range(3)])
        case.run(stream=stream)
    assert len(named(entries, "cuMemAlloc")) == 2


def test_the_stub_would_notice_an_allocation_under_capture(split):
    case, stream = Case(split), new_stream()

    def work():
        case.run(stream=stream)  # which must put the thread's mode back
        with pytest.raises(driver.CudaError, match="CAPTURE_UNSUPPORTED"):
            driver.allocate(16)
        with pytest.raises(mmatune.InputError, match="capture has already failed"):
            case.run(stream=stream)

    with pytest.raises(AssertionError, match="CAPTURE_INVALIDATED"):
        capture(stream, work)


# Lifetime and libraries


def test_close_finishes_the_work_and_frees_everything(load):
    case = Case(load(f"{MMA} split_k=2", "9x8x67"))
    free = driver.free_memory()
    case.run(stream=new_stream())
    assert driver.free_memory() < free
    assert copy.deepcopy(case.kernel) is case.kernel
    for _ in range(2):
        case.kernel.close()
    assert driver.free_memory() == free
    case.check()
    with pytest.raises(mmatune.InputError, match="closed"):
        case.run()


def test_scratch_memory_that_does_not_fit_is_named(split, monkeypatch):
    from tests.stub_driver.api import gpu

    case = Case(split)
    monkeypatch.setattr(gpu.memory, "free_bytes", 0)
    with pytest.raises(
        mmatune.ToolError, match=r"needs [\d,]+ bytes of scratch memory: CUDA_ERROR_OUT_OF_MEMORY"
    ):
        case.run(stream=new_stream())


def test_a_stand_in_for_cupy_gives_its_stream_and_allocates(load, monkeypatch):
    class ndarray(Array):
        device = nullcontext()

        def __getitem__(self, index):
            return self.but(shape=(*self.shape[:-1], index[-1].stop))

    def empty(shape, dtype):
        assert dtype == "float16"
        return ndarray(driver.allocate(2 * shape[0] * shape[1]), element("f16"), shape, (shape[1], 1))

    current, given = new_stream(), new_stream()
    cuda = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=current))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=ndarray, empty=empty, cuda=cuda))
    case = Case(load(MMA, "5x8x16", "f16", ldd=24), kind=ndarray)
    foreign = put(case.problem, "a", case.values["a"])
    out = case.run(a=foreign, out=None)
    assert (type(out), out.shape, out.strides) == (ndarray, (5, 8), (24, 1))
    case.check(out, current)
    case.run(stream=given)
    capture(given, lambda: case.run(stream=given))
    assert (foreign.streams, case.b.streams) == ([current], [-1, given, -1])


def test_pytorch_exports_on_the_kernels_device_and_gets_its_own_back(plain, monkeypatch):
    current = [1]

    class Tensor(Array):
        is_cuda, requires_grad = True, False

        def get_device(self):
            return self.place[1]

        def __dlpack__(self, **options):
            if self.get_device() != current[-1]:
                raise BufferError("it is not on the current device")
            return super().__dlpack__(**options)

    @contextmanager
    def device(ordinal):
        current.append(ordinal)
        try:
            yield
        finally:
            current.pop()

    cuda = SimpleNamespace(current_device=lambda: current[-1], device=device)
    core = SimpleNamespace(_cuda_getCurrentRawStream=lambda _: 0)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=cuda, _C=core))
    case = Case(plain, kind=Tensor)
    case.check(case.run())
    with pytest.raises(mmatune.InputError, match="b is on GPU 1, and the kernel is loaded on GPU 0"):
        case.run(b=case.b.but(place=(2, 1)))
    assert current == [1]
