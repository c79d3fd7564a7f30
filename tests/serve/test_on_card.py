"""Loaded kernels with real PyTorch and CuPy. They need a card."""

import subprocess
import sys

import pytest

import mmatune
from mmatune.config import Config, parse_pins
from mmatune.plan import Plan
from mmatune.problem import parse_problem
from mmatune.runtime.machine import find_machine
from tests.serve.bundles import bundle_for, range_export
from tests.stub_driver import ROOT

pytestmark = pytest.mark.gpu

MMA = "family=mma instr=16x8x16 tile=64x64x64 warps=2x2 swizzle=128 stages=3 promote_k=never"
WGMMA = "family=wgmma instr=64x64x16 tile=64x64x64 warps=4x1 swizzle=128 stages=3 promote_k=never"
TCGEN05 = WGMMA.replace("wgmma", "tcgen05")
TMA_MMA = MMA.replace("=mma", "=tma_mma")
# A K of 1001 is repacked, and split_k takes a workspace.
KERNELS = [
    pytest.param((MMA, 1024), id="mma"),
    pytest.param((f"{MMA} split_k=4", 1001), id="mma with scratch"),
    pytest.param((WGMMA, 1024), id="wgmma", marks=pytest.mark.gpu("sm_90a")),
    pytest.param((f"{WGMMA} split_k=4", 1001), id="wgmma with scratch", marks=pytest.mark.gpu("sm_90a")),
    pytest.param((TCGEN05, 1024), id="tcgen05", marks=pytest.mark.gpu("sm_10")),
    pytest.param((f"{TCGEN05} split_k=4", 1001), id="tcgen05 with scratch", marks=pytest.mark.gpu("sm_10")),
    pytest.param((TMA_MMA, 1024), id="tma_mma", marks=pytest.mark.gpu("sm_120a")),
    pytest.param((f"{TMA_MMA} split_k=4", 1001), id="tma_mma with scratch", marks=pytest.mark.gpu("sm_120a")),
]
M, N = 130, 200


@pytest.fixture(params=KERNELS)
def kernel(request, tmp_path):
    settings, k = request.param
    problem = parse_problem(f"{M}x{N}x{k}", "f16", out_dtype="f32")
    plan = Plan(problem, Config(**parse_pins([settings])), find_machine().gpu)
    with mmatune.load(bundle_for(plan, tmp_path)) as loaded:
        yield loaded


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch is not built for CUDA")
    return module


def operands(torch, kernel):
    """Small whole numbers, so that the product is exact."""
    a, weight = (torch.randint(-3, 4, (rows, kernel.problem.k), device="cuda").half() for rows in (M, N))
    return a, weight.T


def is_product(y, a, b):
    return y.double().equal(a.double() @ b.double())


def test_pytorch_on_its_current_stream_and_on_a_given_one(torch, kernel):
    a, b = operands(torch, kernel)
    assert is_product(kernel(a, b), a, b)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # a launch on any other stream would overtake what follows
        a.neg_()
        assert is_product(kernel(a, b), a, b)
    torch.cuda._sleep(10**8)
    a.neg_()
    y = kernel(a, b, stream=side)
    side.synchronize()
    assert is_product(y, a, b)


def test_two_graphs_replay_at_once(torch, kernel):
    runs = []
    for _ in range(2):
        (a, b), graph = operands(torch, kernel), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = kernel(a, b)
        a.neg_()
        runs.append((graph, torch.cuda.Stream(), (y, a, b)))
    torch.cuda.synchronize()
    for graph, stream, _ in runs * 50:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all(is_product(*tensors) for *_, tensors in runs)


@pytest.fixture
def ranged(torch, tmp_path):
    """Its first bucket has a workspace."""
    problem, gpu = parse_problem(f"8x{N}x1024", "f16", out_dtype="f32"), find_machine().gpu
    plans = [Plan(problem, Config(**parse_pins([each])), gpu) for each in (f"{MMA} split_k=4", MMA)]
    with mmatune.load(range_export(tmp_path, [(1, 64, 0), (65, M, 1)], *plans)) as loaded:
        yield loaded


def test_a_graphs_scratch_memory_goes_with_the_graph(torch, ranged):
    a, b = operands(torch, ranged)
    y = ranged(a[:8], b)

    def held():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(), torch.cuda.memory_allocated()

    before, graph = held(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ranged(a[:8], b, y)
    assert held()[0] > before[0]
    a.neg_()
    graph.replay()
    assert is_product(y, a[:8], b)
    del graph
    assert held() == before


def test_graphs_that_share_a_pool_replay_in_any_order(torch, ranged):
    (a, b), pool, runs = operands(torch, ranged), torch.cuda.graph_pool_handle(), []
    for m in (64, 8, 1):
        graph, y = torch.cuda.CUDAGraph(), a.new_empty(m, N, dtype=torch.float)
        with torch.cuda.graph(graph, pool=pool):
            for _ in range(2):
                torch.full((2**19,), 7, device="cuda")  # a temporary, which must never land on the counters
                ranged(a[:m], b, y)
        runs.append((graph, y))
    for graph, y in runs[::-1] + runs:
        a.neg_()
        graph.replay()
        assert is_product(y, a[: len(y)], b)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_for_every_m_and_in_graph_trees(torch, ranged, mode):
    a, b = operands(torch, ranged)
    assert set(torch.library.opcheck(torch.ops.mmatune.gemm, (ranged.name, a, b)).values()) == {"SUCCESS"}
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ranged(-x, b).neg(), fullgraph=True, dynamic=True, mode=mode)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in (8, 64, M) * 4:
            assert is_product(compiled(x := a.neg_()[:m].clone()), x, b)


def test_a_refusal_leaves_the_context_usable(torch, kernel):
    a, b = operands(torch, kernel)
    with pytest.raises(mmatune.InputError, match="2 B past"):
        kernel(a.new_empty(a.numel() + 1)[1:].view_as(a), b)
    assert is_product(kernel(a, b), a, b)


def test_a_second_card_while_the_first_is_current(torch, tmp_path):
    if torch.cuda.device_count() < 2 or len(set(map(torch.cuda.get_device_capability, (0, 1)))) > 1:
        pytest.skip("needs two cards of one architecture")
    problem = parse_problem(f"{M}x{N}x1024", "f16", out_dtype="f32")
    folder = bundle_for(Plan(problem, Config(**parse_pins([MMA])), find_machine().gpu), tmp_path)
    with torch.cuda.device(0), mmatune.load(folder, device=1) as second:
        here = operands(torch, second)
        a, b = (each.to("cuda:1") for each in here)
        y = second(a, b)
        assert (y.device.index, torch.cuda.current_device()) == (1, 0)
        assert is_product(y, a, b)
        with pytest.raises(mmatune.InputError, match=r"^a .*GPU 0.*GPU 1"):
            second(*here)


def test_cupy_on_its_stream_and_in_a_graph(kernel):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, weight = (
            cupy.random.randint(-3, 4, (rows, kernel.problem.k)).astype("float16") for rows in (M, N)
        )
        expected = a.get().astype(float) @ weight.get().astype(float).T
        y = kernel(a, weight.T)
        assert isinstance(y, cupy.ndarray) and (y.get() == expected).all()
        stream.begin_capture()
        kernel(a, weight.T, y)
        graph = stream.end_capture()
        a *= -1
        graph.launch(stream)
        assert (y.get() == -expected).all()


@pytest.mark.usefixtures("torch")
def test_the_example(tmp_path):
    command = [
        sys.executable,
        ROOT / "examples/linear.py",
        "--hidden",
        "512",
        "--width",
        "1024",
        "--trials",
        "3",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "3 layers swapped" in done.stdout and "same bits" in done.stdout


@pytest.mark.usefixtures("torch")
def test_the_example_of_experts(tmp_path):
    sizes = ["--hidden", "512", "--width", "256", "--experts", "16", "--top-k", "2", "--trials", "3"]
    command = [sys.executable, ROOT / "examples/experts.py", *sizes]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "relative difference" in done.stdout, done.stderr
