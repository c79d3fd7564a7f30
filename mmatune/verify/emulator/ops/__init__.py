"""The instructions, a family a module. Importing a module registers its handlers."""

from mmatune.verify.emulator.ops import (  # noqa: F401
    atomic,
    barrier,
    bits,
    bulk,
    compare,
    control,
    convert,
    cp_async,
    floating,
    integer,
    load_store,
    matrix_move,
    mbarrier,
    mma,
    move,
    warp,
    wgmma,
    wmma,
)
