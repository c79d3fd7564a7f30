"""Why a mutant is harmless, decided from the kernel's text before it runs."""

import re
from dataclasses import dataclass, replace

from mmatune.launch import Launch


@dataclass(frozen=True)
class Site:
    """The instruction that is changed, which is `lines[at]`."""

    lines: list[str]
    at: int
    opcode: str
    operands: list[str]
    launch: Launch

    @property
    def ptx(self):
        return "\n".join(self.lines)

    def until(self, pattern, step, passing):
        """The lines up to the nearest match, forwards or backwards, or None if another path may join them.

        `passing` names the labels that only these lines jump to.
        """
        between = []
        for line in (line.strip() for line in self.lines[self.at + step :: step]):
            if re.search(pattern, line):
                return between, line
            if line.endswith(":") and not re.match(rf"\$({passing})_", line):
                break
            between.append(line)
        return None


def why_harmless(change, site):
    if field := re.fullmatch(r"([AB])'s (.*) \+ 1", change):
        return _why_unread(field[1], field[2], site)
    if site.opcode.startswith("wgmma.wait_group") and _only_frees_registers(site):
        return "it only lets ptxas reuse the registers of A, which are distinct in the PTX"
    if site.opcode == "cp.async.wait_group" and _repeats_a_wait(site):
        return "the loop has just waited for every group"
    if site.opcode.startswith("mbarrier.try_wait") and change != "other parity" and (why := _why_moot(site)):
        return why
    if site.opcode.startswith("mapa") and (why := _why_any_rank_serves(change, site)):
        return why
    if change == "every CTA receives" and "cta_group::2" in site.opcode and site.launch.cluster == (2, 1, 1):
        return "the pair is the whole cluster"
    if change == "deleted":
        return _why_unneeded(site)
    if change == "only in thread 0" and _meets_before_any_access(site):
        return "the CTA's barrier follows"
    if change == "only if it is lane 0" and "prefetch.tensormap" in site.lines[site.at + 2]:
        return "the elected thread only prefetches"
    if change in ("CTA scope", "no acquire") and site.opcode.startswith("mbarrier.try_wait"):
        return "only st.async's data is read after it, which the barrier's count of bytes covers"
    return None


def _why_moot(site):
    """Of the waits that keep a CTA until its peers' last arrivals are in."""
    before = site.until(r"^mbarrier|^clusterlaunchcontrol|^\$linger", -1, r"\w+")
    if "tcgen05" in site.ptx and before and before[1].startswith("$linger"):
        return "it waits for commits, and later ones are waited for before the cluster's last barrier"
    after = site.until(r"^mbarrier|^bar|^tcgen05|^ld|^cp|^ret;", 1, r"\w+")
    rest = replace(site, at=site.at + len(after[0]) + 1)
    if after[1].startswith("mbarrier.try_wait") and "try_cancel" in site.ptx and _is_the_warps_last(rest):
        return "the same threads' next arrivals are waited for"
    return None


def _why_any_rank_serves(change, site):
    offset = re.search(rf"sub\.u32 (\S+), {site.operands[0]},", site.lines[site.at + 1])
    if offset and len(re.findall(rf"{offset[1]}\b", site.ptx)) == 1:
        return "nothing uses the address"
    if change == "the CTA's own rank" and site.operands[2] == "0" and _is_the_first_ctas(site):
        return "only the CTA of rank 0 runs it"
    return None


def _is_the_first_ctas(site):
    """Whether it is in the loop over tiles of launch control's asker, or of the issuer of a cluster's one pair."""
    before, after = (
        site.until(pattern, step, r"\w+") for pattern, step in ((r"^\$unit_", -1), (r"bra \$unit_", 1))
    )
    loop = " ".join(before[0] + after[0]) if before and after else ""
    return "try_cancel" in loop or ("mma.cta_group::2" in loop and site.launch.cluster == (2, 1, 1))


def _why_unneeded(site):
    if site.opcode.startswith(("barrier.cluster.wait", "cp.async.wait_all")) and _is_the_warps_last(site):
        return "only the warp's exit follows"
    if (
        site.opcode.startswith("fence.proxy")
        and "st.async" in site.ptx
        and site.launch.problem.out_scales == "block"
    ):
        return "the team has met over its maxima since it read the sums from the ring"
    if (
        site.opcode.startswith("fence.proxy")
        and "query_cancel" in site.lines[site.at - 1]
        and _is_the_first_ctas(site)
    ):
        return "the thread that loads learns of this read, and fences, before it permits the next request"
    if site.opcode.startswith("fence.mbarrier_init") and "arrive.relaxed" not in site.ptx:
        return "the barrier that follows is itself a release"
    if site.opcode.startswith("setmaxnreg.inc"):
        return "PTX has no register limit to overrun; a spill is for ptxas to report"
    if site.opcode.startswith("wgmma.fence") and _is_fenced_already(site):
        return "nothing has touched the group's registers since the last fence"
    if site.opcode.startswith("wgmma.commit_group") and _joins_the_next_group(site):
        return "the next commit takes these wgmmas too, before any wait that matters"
    if site.opcode == "cp.async.bulk.commit_group":
        following = site.until(r"cp\.async\.bulk\.(commit|wait)_group", 1, "skip")
        if following and "commit" in following[1]:
            return "the next commit takes these stores too, before any wait"
    if site.opcode == "bar.sync" and _repeats_a_barrier(site):
        return "only bulk stores have been issued since the same barrier"
    if site.opcode == "bar.sync" and site.launch.problem.groups and _precedes_the_table(site):
        return "the barriers of the groups' table follow"
    if site.opcode == "bar.warp.sync" and (why := _why_the_warp_is_ordered(site)):
        return why
    return None


def _is_the_warps_last(site):
    rest = site.until(r"^ret;", 1, "skip")
    return rest and all(re.search(r":$|bra \$wait_|^tcgen05\.fence", line) for line in rest[0])


def _meets_before_any_access(site):
    return site.until(r"^bar\.sync 0;|\b(ld|st|atom|cp)\.\S*global", 1, r"\w+")[1] == "bar.sync 0;"


def _precedes_the_table(site):
    return "[param_offsets]" in " ".join(site.until(r"^bar\.sync 0;|mbarrier|^ret;", 1, r"\w+")[0])


def _repeats_a_wait(site):
    before = site.until(r"^cp\.async\.", -1, "pass")
    return before and before[1] == "cp.async.wait_group 0;"


def _why_the_warp_is_ordered(site):
    """By the nearest instruction, one way or the other, that orders the warp or passes data within it."""
    if "fence::after" in site.lines[site.at + 1]:
        return "it keeps a lane from missing a phase, and the emulator takes a warp through a wait as one"
    if "fence.proxy" in site.lines[site.at - 1] and "stmatrix" in site.lines[site.at - 2]:
        return "the stmatrix before it orders the warp, in the emulator's model"
    if "fence::before" in site.lines[site.at - 1] and not any(
        "tcgen05.ld" in line for line in site.lines[: site.at]
    ):
        return "the warp has loaded nothing from the accumulator that it hands over"
    telling = r"\b(bar\.|barrier\.|wmma\.|shfl\.|atom\.|st\.|ld\.shared|ldmatrix|stmatrix|cp\.async\.c[ag])"
    before, after = ((site.until(telling, step, "skip|split") or ("", ""))[1] for step in (-1, 1))
    if any(line.startswith("bar") for line in (before, after)):
        return "another barrier is beside it"
    if any(line.startswith(("wmma.", "shfl.")) for line in (before, after)):
        return "a wmma or shfl beside it orders the warp, in the emulator's model"
    if site.until(rf"{telling}|^wgmma\.wait", -1, r"\w+")[1].startswith("wgmma") and after.startswith(
        "st.shared"
    ):
        return "the main loop's wgmma has ordered the warp since it last read its strip"
    if site.lines[site.at - 1].strip().startswith("$not_first"):
        earlier = site.until(r"^bar\.sync|^\$split_", -1, r"\w+")
        if earlier[1].startswith("bar.sync"):
            return "the team has met over its maxima since the first split read the ring"
    if before.startswith("ldmatrix") and "mbarrier.arrive" in site.lines[site.at + 1]:
        return "the ldmatrix before it orders the warp, whose stage then goes back"
    spans = (site.until(r"^bar\.", step, "skip") for step in (-1, 1))
    places = [set(re.findall(r"\.shared.*(\[.*\])", "\n".join(span[0]))) for span in spans if span]
    if before.startswith("ld.shared") and len(places) == 2 and places[0] == places[1]:
        return "each thread overwrites only what it has read itself"
    since = site.until(r"^bar\.sync", -1, "skip|split")
    if after.startswith("st.shared") and since and re.search(r"\[%\w+", after)[0] not in " ".join(since[0]):
        return "the stores that follow are the first to their buffer since the CTA's barrier"
    return None


def _is_fenced_already(site):
    if not (before := site.until(r"^wgmma\.fence", -1, "wait")):
        return False
    group, _ = site.until(r"^wgmma\.commit_group", 1, "wait")
    registers = set(re.findall(r"%\w+", " ".join(re.findall(r"\{.*?\}", " ".join(group)))))
    others = " ".join(line for line in before[0] if not line.startswith("wgmma"))
    return registers.isdisjoint(re.findall(r"%\w+", others))


def _joins_the_next_group(site):
    after = site.until(r"^wgmma\.wait_group", 1, "wait")
    if not after or not any("wgmma.commit_group" in line for line in after[0]):
        return False
    return after[1].endswith(" 0;") or _only_frees_registers(replace(site, at=site.at + len(after[0]) + 1))


def _only_frees_registers(site):
    """Before a later wait covers its wgmmas, no stage is released, no sum is used, and A goes to new registers."""
    after = site.until(r"^wgmma\.wait_group", 1, "wait")
    if not after or after[1][-2:] not in ("0;", "1;") or not any("commit_group" in line for line in after[0]):
        return False
    others = " ".join(line for line in after[0] if not line.startswith("wgmma"))
    loaded = set(re.findall(r"%\w+", " ".join(re.findall(r"ldmatrix\S* \{(.*?)\}", others))))
    earlier = re.findall(r"%\w+", " ".join(site.lines[: site.at]))
    return loaded and loaded.isdisjoint(earlier) and not re.search(r"arrive|bar\.|%f", others)


def _repeats_a_barrier(site):
    before = site.until(re.escape(site.lines[site.at].strip()), -1, "skip")
    return before and not re.search(r"\b(ld|st|atom|red|wgmma|mbarrier|fence)|wait", " ".join(before[0]))


def why_map_is_harmless(ptx, index):
    name = re.findall(r"\.param\b[^,()\[]*\s(\w+)\s*[\[,)]", ptx)[index]
    found = re.search(rf"mov\.b64 (\S+), {name};\s*cvta\.param\.u64 (\S+), \1;", ptx)
    return "no copy uses this map" if found and not re.search(rf"cp\.\S+ .*\[{found[2]},", ptx) else None


def _why_unread(operand, field, site):
    """Fields that the ISA's canonical layouts do not use for this operand of the instruction."""
    if site.opcode.startswith("tcgen05"):  # which are K-major and swizzled in the kernels that are mutated
        return "a swizzled K-major operand ignores LBO" if field == "LBO" else None
    tensor = ("ba" if "swap=yes" in site.lines[1] else "ab")[operand == "B"]
    maps = (param.tensor_map for param in site.launch.params if param.tensor_map)
    swizzles = {spec.tensor: spec.swizzle for spec in maps}
    swizzle = swizzles.get(tensor, swizzles["b"])  # a gathered A has no map
    rows = 64 if operand == "A" else int(re.search(r"m64n(\d+)", site.opcode)[1])
    # B's transpose operand is the last whether or not A, in registers, lacks one.
    mn_major = (
        re.search(r"\.b?f16\.b?f16$", site.opcode) and site.operands[-2 if operand == "A" else -1] == "1"
    )
    if field == "base offset" and not swizzle:
        return "an unswizzled operand has no base offset"
    if field == "LBO" and swizzle and not mn_major:
        return "a swizzled K-major operand ignores LBO"
    if field == "LBO" and swizzle and 2 * rows <= swizzle:
        return "the MN-major operand is one swizzle atom wide"
    if field == "SBO" and rows == 8 and not (mn_major and swizzle):
        return "the operand has one group of 8 rows"
    return None
