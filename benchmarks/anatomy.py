"""Static counts for each part of a Hopper GEMM's SASS, whoever wrote it."""

from typing import NamedTuple

from mmatune.verify.listing import Listing
from mmatune.verify.sass import main_loop


class Anatomy(NamedTuple):
    """Paths are the shortest, so they count no spin and no optional work."""

    prologue: (
        int  # from entry to the first TMA load, by way of the barriers' set-up, for which it has to wait
    )
    prologue_fences: int
    divisions: int  # anywhere
    producer: float  # its loop, for each TMA load
    main_loop: float  # for each wgmma
    first_store: int  # from the last wgmma
    tail: int  # from there to the exit, by way of the last store
    device_fences: int
    instructions: int


def anatomy(sass: str) -> Anatomy:
    listing, loop = Listing(sass), main_loop(sass)
    loads = listing.find("UTMALDG")
    prologue = _path(listing, 0, listing.find("SYNCS.EXCH"), loads)
    producer = listing.innermost_loop(set(loads))
    last_product = max(index for index, each in enumerate(listing.code) if each.is_product)
    first_store = _path(
        listing, last_product, listing.find("STAS") or [last_product], _output_stores(listing)
    )
    return Anatomy(
        prologue=len(prologue),
        prologue_fences=len(set(prologue) & set(listing.find("FENCE", "MEMBAR"))),
        divisions=len(listing.find("MUFU.RCP")),
        producer=round(len(producer) / len(set(producer) & set(loads)), 1),
        main_loop=round(loop.instructions / loop.wgmmas, 1),
        first_store=len(first_store),
        tail=len(_path(listing, first_store[-1], _output_stores(listing)[-1:], listing.find("EXIT"))),
        device_fences=len(listing.find("MEMBAR.ALL.GPU", "MEMBAR.SC.GPU", "MEMBAR.ALL.SYS", "MEMBAR.SC.SYS")),
        instructions=len(listing.code) - len(listing.find("NOP")),
    )


def _output_stores(listing: Listing) -> list[int]:
    """Where TMA stores the output, any other stores are of partial sums."""
    return listing.find("UTMASTG") or listing.find("STG")


def _path(listing: Listing, start: int, *stops: list[int]) -> list[int]:
    path = [start]
    for ends in stops:
        if not (leg := listing.shortest_path(path[-1], ends)):
            raise LookupError(f"no path leads from instruction {path[-1]} to any of {ends}")
        path += leg[1:]
    return path
