"""A tiny split-K GEMM that reduces through a workspace, and ways of getting that wrong."""

from mmatune.launch import Kernel, Launch, Param
from mmatune.problem import parse_problem
from mmatune.toolchain.ptxas import assemble

M, N, K = 2, 4, 8

RESET = "st.global.u32 [%counter], 0;"
# Whoever finds the counter already full takes the partial sums as they are.
TRUST_A_FULL_COUNTER = """
    ld.relaxed.gpu.global.u32 %count, [%counter];
    setp.ge.u32 %p, %count, 8;
    @%p bra reduce;
"""
WAIT_FOR_THE_LAST_LAUNCH = "griddepcontrol.wait; griddepcontrol.launch_dependents;"

# A thread is an element of C and a CTA is a step of K. The workspace has 8 counters, then 8x8 products.
_TEMPLATE = """
.version 8.8
.target {arch}
.address_size 64
.visible .entry split_k(.param .u64 a, .param .u64 b, .param .u64 c, .param .u64 workspace) {{
    .reg .b64 %from, %counter, %to;
    .reg .b32 %element, %k, %index, %count;
    .reg .b16 %half;
    .reg .f32 %x, %y;
    .reg .pred %p;
    mov.u32 %element, %tid.x;
    mov.u32 %k, %ctaid.x;
    ld.param.u64 %counter, [workspace];
    mad.wide.u32 %counter, %element, 4, %counter;
    {start}
    shr.u32 %index, %element, 2;
    mad.lo.u32 %index, %index, 8, %k;
    ld.param.u64 %from, [a];
    mad.wide.u32 %from, %index, 2, %from;
    ld.global.b16 %half, [%from];
    cvt.f32.f16 %x, %half;
    and.b32 %index, %element, 3;
    mad.lo.u32 %index, %index, 8, %k;
    ld.param.u64 %from, [b];
    mad.wide.u32 %from, %index, 2, %from;
    ld.global.b16 %half, [%from];
    cvt.f32.f16 %y, %half;
    mul.f32 %x, %x, %y;
    mad.wide.u32 %to, %k, 32, %counter;
    st.global.f32 [%to+32], %x;
    atom.acq_rel.gpu.global.add.u32 %count, [%counter], 1;
    setp.ne.u32 %p, %count, 7;
    @%p ret;
    bra sum;
reduce:
    setp.ne.u32 %p, %k, 0;
    @%p ret;
sum:
    mov.f32 %x, 0f00000000;
    {adds}
    ld.param.u64 %to, [c];
    mad.wide.u32 %to, %element, 4, %to;
    st.global.f32 [%to], %x;
    {end}
    ret;
}}
"""
_ADDS = "".join(f"ld.global.f32 %y, [%counter+{32 * (k + 1)}]; add.f32 %x, %x, %y;\n" for k in range(K))


def split_k(start="", end=RESET, arch="sm_90a", **changes):
    ptx = _TEMPLATE.format(start=start, adds=_ADDS, end=end, arch=arch)
    assembly = assemble(ptx, arch)
    assert assembly.cubin, assembly.log
    launch = {
        "entry": "split_k",
        "arch": arch,
        "grid": (K, 1, 1),
        "block": (M * N, 1, 1),
        "cluster": (1, 1, 1),
        "shared_bytes": 0,
        "problem": parse_problem(f"{M}x{N}x{K}", "f16", out_dtype="f32"),
        "params": tuple(Param(pointer=name) for name in ("a", "b", "c", "workspace")),
        "workspace_bytes": 4 * M * N * (1 + K),
    }
    return Kernel(ptx, assembly.cubin, Launch(**launch | changes))
