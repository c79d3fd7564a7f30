"""Loaded cubins. The stub cannot run SASS, so it finds the PTX that the cubin cache keeps beside each."""

import ctypes
import fcntl
import hashlib
import math
import os
import re
import struct
from pathlib import Path

from tests.stub_driver.status import Code, require

SHARED_WITHOUT_OPT_IN = 48 * 1024
_RESERVED_PER_CTA = 1024


def read_image(address):
    """The driver is given no length: an ELF file ends with its section or program headers."""
    header = ctypes.string_at(address, 64)
    require(header.startswith(b"\x7fELF"), "the image is not a cubin", Code.INVALID_IMAGE)
    programs, sections = struct.unpack_from("<QQ", header, 32)
    program_size, program_count, section_size, section_count = struct.unpack_from("<4H", header, 54)
    end = max(programs + program_size * program_count, sections + section_size * section_count)
    return ctypes.string_at(address, end)


def find_source(cubin):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mmatune")
    folders = [cache, *map(Path, filter(None, [os.environ.get("TRITON_CACHE_DIR")]))]
    for path in (path for folder in folders for path in folder.rglob("*.cubin")):
        if path.stat().st_size == len(cubin) and path.read_bytes() == cubin:
            return path.with_suffix(".ptx").read_text()
    require(False, f"the cubin is not in {cache}, so its PTX is unknown", Code.INVALID_IMAGE)


def kernel_number(folder, digest):
    """The count is kept in a file, so that it outlives a worker that is killed."""
    with (folder / "kernels.txt").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        known = file.read().split()
        if digest not in known:
            file.write(digest + "\n")
            known.append(digest)
    return known.index(digest) + 1


class Module:
    def __init__(self, cubin, folder):
        self.digest = hashlib.sha1(cubin).hexdigest()
        self.ptx = find_source(cubin)
        self.number = 0 if "mmatune_compare" in self.ptx else kernel_number(folder, self.digest)
        self.default_time_us = 5 + 5 * int(self.digest[:8], 16) / 2**32
        self.loaded = True
        self.repacks = 0
        # The ELF flags hold the SM that the SASS is for, in a place that depends on the ABI's version.
        self._built_for = divmod(cubin[49] if cubin[8] >= 8 else cubin[48], 10)

    def runs_on(self, capability):
        target, specific = self._built_for, re.search(r"\.target\s+sm_\d+a", self.ptx)
        return target == capability if specific else target[0] == capability[0] and target <= capability


class Function:
    def __init__(self, module, name, smem_per_block):
        text = re.sub(r"//.*", "", module.ptx)
        entry = re.search(rf"\.entry\s+{re.escape(name)}\s*\((.*?)\)(.*?)\{{", text, re.DOTALL)
        require(entry, f"the module has no entry {name}", Code.NOT_FOUND)
        self.module, self.name = module, name
        self.param_sizes = [_param_size(param) for param in entry[1].split(",") if param.strip()]
        self._directives = entry[2]
        self.shared_limit = SHARED_WITHOUT_OPT_IN
        self.cluster_limit = 8
        self.carve_out = -1
        self._shared_per_sm = smem_per_block + _RESERVED_PER_CTA

    def ctas_per_sm(self, threads, shared_bytes):
        """Registers are ignored. With no preference, the stub makes room for one CTA, as a driver may."""
        by_memory = self._shared_per_sm * self.carve_out // 100 // (shared_bytes + _RESERVED_PER_CTA)
        return min(max(by_memory, 1) if shared_bytes else 32, 2048 // threads, 32)

    def _directive(self, name):
        found = re.search(rf"\.{name}\s+([\d,\s]+)", self._directives)
        return found and (*map(int, found[1].split(",")), 1, 1)[:3]

    def check_launch(self, grid, block, cluster, shared_bytes):
        """Returns the cluster's extents, which the kernel itself may fix."""
        require(self.module.loaded, "the function's module was unloaded", Code.INVALID_HANDLE)
        require(min(grid) >= 1 and grid[0] < 2**31 and max(grid[1:]) < 2**16, f"the grid {grid} is illegal")
        require(1 <= math.prod(block) <= 1024 and block[2] <= 64, f"the block {block} is illegal")
        require(self._directive("reqntid") in (None, block), f"the block {block} is not .reqntid")
        most = self._directive("maxntid") or block
        require(math.prod(block) <= math.prod(most), f"the block {block} is over .maxntid")
        limit = self.shared_limit
        require(shared_bytes <= limit, f"{shared_bytes} B of shared memory, with an opt-in for {limit}")
        fixed = self._directive("reqnctapercluster")
        cluster = cluster or fixed or (1, 1, 1)
        legal = fixed in (None, cluster) and 1 <= math.prod(cluster) <= self.cluster_limit
        legal = legal and all(whole % part == 0 for whole, part in zip(grid, cluster, strict=True))
        require(legal, f"the cluster {cluster} does not suit the grid {grid}", Code.INVALID_CLUSTER_SIZE)
        return cluster


def _param_size(declaration):
    bits = int(re.search(r"\.[bsuf](8|16|32|64)\b", declaration)[1])
    count = re.search(r"\[(\d+)\]", declaration)
    return bits // 8 * (int(count[1]) if count else 1)
