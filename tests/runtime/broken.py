"""Kernels that really misbehave, on a card and in the emulator alike."""

import msgspec

from mmatune.launch import Kernel, Param
from mmatune.toolchain.ptxas import assemble

IDLE = ""
STRAY_STORE = "mov.u64 %address, 256; mov.u32 %word, 1; st.global.u32 [%address], %word;"
HANG = """
    mov.u32 %word, barrier;
    mbarrier.init.shared::cta.b64 [%word], 1;
wait:
    mbarrier.try_wait.parity.shared::cta.b64 %done, [%word], 0;
    @!%done bra wait;
"""

_TEMPLATE = """
.version 8.8
.target {arch}
.address_size 64
.visible .entry broken(.param .u64 c) {{
    .reg .b64 %address;
    .reg .b32 %word;
    .reg .pred %done;
    .shared .align 8 .b64 barrier;
    {body}
    ret;
}}
"""


def with_body(kernel, body):
    """A kernel of one thread that runs `body`, for the same problem as `kernel`."""
    ptx = _TEMPLATE.format(body=body, arch=kernel.launch.arch)
    assembly = assemble(ptx, kernel.launch.arch)
    assert assembly.cubin, assembly.log
    one = 1, 1, 1
    launch = msgspec.structs.replace(
        kernel.launch, entry="broken", grid=one, block=one, shared_bytes=0, params=(Param(pointer="c"),)
    )
    return Kernel(ptx, assembly.cubin, launch)
