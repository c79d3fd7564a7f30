"""The repacking launch on its own, against numpy."""

import random
import re
import struct

import numpy as np
import pytest

from mmatune.arithmetic import ceil_div, round_up
from mmatune.codegen.repack.entry import entry_for, repack_entry
from mmatune.isa.gpus import GPUS
from mmatune.plan.repack import repack_jobs, repack_launch
from mmatune.plan.sources import in_place, source
from mmatune.problem import parse_problem
from mmatune.toolchain.ptxas import assemble
from mmatune.toolchain.tools import disassemble
from mmatune.verify.emulator import GlobalMemory, parse, run
from tests.kernels import plan_for

DTYPES = {4: "s4", 8: "s8", 16: "f16", 32: "tf32", 64: "f64"}
TRANSPOSED = (4, 8, 16, 32)


def targets(problem, tensors="ab", transposing=True):
    """No stride is a multiple of this alignment, so every input is repacked."""
    return [source(problem, tensor, "cp.async", not transposing, 2**32) for tensor in tensors]


def module_of(entry, arch="sm_80"):
    return f".version 8.0\n.target {arch}\n.address_size 64\n{entry}\n"


def launch(problem, packed, memory, addresses, grid=None, **options):
    repack = repack_launch(problem, packed, GPUS["a100"])
    params = [
        struct.pack("<Q", addresses[param.pointer])
        if param.pointer
        else struct.pack("<I", param.u32)
        if isinstance(param.u32, int)
        else struct.pack("<Q", param.u64)
        for param in repack.params
    ]
    module = parse(module_of(entry_for(repack_jobs(problem, packed), programmatic=False)))
    shape = {"grid": (grid, 1, 1) if grid else repack.grid, "block": repack.block}
    findings = run(module, repack.entry, **shape, params=params, memory=memory, strict=True, **options)
    assert findings.ok, (str(problem), findings.faults)
    return findings


def allocate(problem, packed):
    """Each buffer has exactly its size, so the emulator reports any access past it."""
    memory, repack, addresses = GlobalMemory(), repack_launch(problem, packed, GPUS["a100"]), {}
    for each in packed:
        addresses[each.tensor] = memory.allocate(problem.tensor(each.tensor).nbytes, read_only=True)
        addresses[each.buffer] = memory.allocate(getattr(repack, f"{each.buffer}_bytes"))
    return memory, addresses


def elements(raw, bits):
    if bits == 4:
        return np.stack([raw & 15, raw >> 4], axis=-1).reshape(*raw.shape[:-1], -1)
    return raw.view(f"u{bits // 8}")


def check(problem, packed, grid=None):
    """Padding and spare nibbles hold random bits, like the rest. Returns the bank conflicts."""
    (memory, addresses), expected = allocate(problem, packed), {}
    for seed, each in enumerate(packed):
        given = in_place(problem, each.tensor)
        raw = np.random.default_rng(seed).integers(
            0, 256, (problem.batch, given.outer, given.stride_bytes), "u1"
        )
        memory.write(addresses[each.tensor], raw)
        values = elements(raw, each.bits)[..., : given.inner]
        values = values if given.k_major == each.k_major else values.swapaxes(1, 2)
        expected[each] = np.pad(values, ((0, 0), (0, 0), (0, -each.inner % (128 // each.bits))))
    findings = launch(problem, packed, memory, addresses, grid, count_bank_conflicts=True)
    for each, values in expected.items():
        buffer, shape = (
            memory.allocation(addresses[each.buffer]),
            (problem.batch, each.outer, each.stride_bytes),
        )
        written = slice(round_up(ceil_div(each.inner * each.bits, 8), 16))
        data, defined = (
            plane[: buffer.nbytes].reshape(shape)[..., written] for plane in (buffer.data, buffer.defined)
        )
        assert defined.all(), str(problem)
        np.testing.assert_array_equal(elements(data.copy(), each.bits), values, str(problem))
    return findings.bank_conflicts


def random_problem(rng, bits, a_layout, b_layout):
    """Of at most about 48 KiB an input, and often thin one way."""

    def extent(most):
        return rng.choice([1, rng.randint(1, 20), rng.randint(1, most), rng.randint(1, most)])

    batch, k = rng.choice([1, 1, 2, 5]), extent(rng.choice([300, 1500]))
    m, n = (extent(max(2, 48 * 1024 // (batch * round_up(k * bits, 128) // 8))) for _ in "mn")
    options = {"a_layout": a_layout, "b_layout": b_layout, "batch": batch}
    tight = parse_problem(f"{m}x{n}x{k}", DTYPES[bits], **options)
    for tensor in "ab":
        padding = rng.choice([0, 0, rng.randint(1, 40), -tight.tensor(tensor).leading % 32])
        options[f"ld{tensor}"] = tight.tensor(tensor).leading + round_up(padding, 2 if bits == 4 else 1)
    return parse_problem(tight.shape, DTYPES[bits], **options)


@pytest.mark.parametrize("bits", DTYPES)
@pytest.mark.sample(every=4)
def test_ragged_inputs_are_repacked_on_any_grid(bits):
    rng = random.Random(bits)
    for _ in range(10):
        problem = random_problem(rng, bits, *(rng.choice(["row", "col"]) for _ in "ab"))
        transposing = bits in TRANSPOSED and rng.random() < 0.8
        packed = targets(problem, rng.choice(["a", "b", "ab", "ab"]), transposing)
        check(problem, packed, grid=rng.choice([None, None, 1, 2, 7]))


@pytest.mark.parametrize("bits", DTYPES)
@pytest.mark.parametrize("rows", [1, 32, 33, 1056, 1057])
def test_rows_of_one_element_are_copied_up_to_the_end_of_the_input(bits, rows):
    problem = parse_problem(f"{rows}x1x1", DTYPES[bits])
    assert check(problem, targets(problem, "a")) == {}


def tile_shapes(bits):
    """A ragged matrix of two tiles for each shape of tile, the widest first."""
    side = 128 // bits
    for log_down in range((1024 // side).bit_length() - 1):
        down, across = 2**log_down, 1024 // side >> log_down
        rows, columns = (down, 2 * across) if across > 8 else (2 * down, across)
        yield (down, across), f"{columns * side - 3}x1x{rows * side - 1}"


@pytest.mark.parametrize("bits", TRANSPOSED)
@pytest.mark.sample(every=4)
def test_every_shape_of_tile_is_read_without_bank_conflicts(bits):
    for tile, shape in tile_shapes(bits):
        problem = parse_problem(shape, DTYPES[bits], a_layout="col")
        [job] = repack_jobs(problem, packed := targets(problem, "a"))
        assert (job.tile, job.pieces) == (tile, 2)
        lines = module_of(entry_for((job,), programmatic=False)).splitlines()
        conflicting = {lines[line - 1].split()[0] for line in check(problem, packed)}
        assert conflicting <= ({"cp.async.cg.shared.global"} if tile[1] < 8 else set()), tile


@pytest.mark.parametrize("bits", TRANSPOSED)
def test_aligned_rows_are_transposed_without_bank_conflicts(bits):
    problem = parse_problem("1x288x256", DTYPES[bits], b_layout="row")
    assert check(problem, targets(problem, "b")) == {}


@pytest.mark.parametrize("layout", ["row", "col"])
def test_rows_far_apart_are_read_past_four_gibibytes(layout):
    problem = parse_problem("5x1x5", "f16", a_layout=layout, lda=2**30 - 1, batch=8)
    [packed] = targets(problem, "a")
    memory, addresses = allocate(problem, [packed])
    values = np.arange(1, 201, dtype="u2").reshape(8, 5, 5)
    for index, row in enumerate(values.reshape(-1, 5)):
        memory.write(
            addresses["a"] + index * problem.tensor("a").stride_bytes, row
        )  # the padding is uninitialised
    launch(problem, [packed], memory, addresses)
    result = np.frombuffer(memory.read(addresses["packed_a"], 40 * 16), "u2").reshape(8, 5, 8)
    expected = values if layout == "row" else values.swapaxes(1, 2)
    np.testing.assert_array_equal(result, np.pad(expected, ((0, 0), (0, 0), (0, 3))))


@pytest.mark.parametrize("layout", ["row", "col"])
def test_the_last_row_is_written_past_four_gibibytes(layout):
    problem = parse_problem(f"{2**16 + 1}x1x{2**15 + 1}", "s8", a_layout=layout, batch=3)
    [packed] = targets(problem, "a")
    memory, addresses = allocate(problem, [packed])
    memory.allocation(addresses["a"]).compute = lambda offsets, width: (
        (offsets[:, None] + np.arange(width)) % 251
    ).astype("u1")
    [job] = repack_jobs(problem, [packed])
    last = [(job.pieces - back, 0, 0) for back in (1, 2, 3)]
    launch(problem, [packed], memory, addresses, grid=job.pieces, ctas=last)
    result = memory.read(addresses["packed_a"] + 3 * packed.batch_bytes - packed.stride_bytes + 2**15, 16)
    assert result == bytes([(problem.tensor("a").nbytes - 1) % 251]) + bytes(15)


def test_the_text_does_not_depend_on_sizes():
    def entry(shape, **problem):
        return repack_entry(
            plan_for(
                "instr=64x32x32 tile=64x32x128 warps=4x1 stages=2", shape, "e4m3", b_layout="row", **problem
            )
        )

    assert entry("1x1x1") == entry("4096x4096x1001") == entry("70x50257x64", lda=67, batch=9)
    assert "griddepcontrol.launch_dependents" in entry("1x1x1")


@pytest.mark.parametrize(
    ("arch", "bits"),
    [("sm_80", 4), ("sm_80", 16), ("sm_89", 8), ("sm_90a", 8), ("sm_90a", 32), ("sm_90a", 64)],
)
@pytest.mark.sample(every=4)
def test_it_assembles_with_no_spill_and_a_copy_loads_ahead_of_its_stores(arch, bits):
    problem = parse_problem("99x99x99", DTYPES[bits], b_layout="row")
    jobs = repack_jobs(problem, targets(problem, transposing=bits in TRANSPOSED))
    assembly = assemble(module_of(entry_for(jobs, programmatic=arch == "sm_90a"), arch), arch)
    assert " 0 bytes spill stores" in assembly.log
    ahead = disassemble(assembly.cubin).partition("STG.E.128")[0]
    assert sum(map(int, re.findall(r"LDG\.E\.(64|128)", ahead))) >= 4 * (128 + 64)
