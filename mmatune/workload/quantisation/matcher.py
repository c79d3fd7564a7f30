"""The program that matches lists of names and patterns against a model's modules.

A file's regular expression can run for ever, and `re` has no limit of its own, so this is a process that the
system stops. It imports only the standard library, to start quickly. It reads one JSON request, and writes a line
for each entry as that is done, and after each list a line with the modules that it matched.
"""

import json
import re
import resource
import signal
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

MATCHED, UNMATCHED, AMBIGUOUS = "matched", "unmatched", "ambiguous"
_MOST_BYTES = 2**30

Spellings = Sequence[Sequence[str]]  # each has a name for every module, in one order
Index = Mapping[tuple[str, bool], list[int]]


def _index(spellings: Spellings, wanted: set[tuple[str, bool]]) -> Index:
    """The modules of each name, in the first spelling that has it. One that is not whole may be any dotted part."""
    found: dict[tuple[str, bool], list[int]] = {}
    for names in spellings:
        lengths = {name.count(".") + 1 for name, is_whole in wanted if not is_whole}
        here = defaultdict(list)
        for module, name in enumerate(names if wanted else ()):
            if (name, True) in wanted:
                here[name, True].append(module)
            words = name.split(".")
            for length in lengths:
                for start in range(len(words) - length + 1):
                    if (key := (".".join(words[start : start + length]), False)) in wanted:
                        here[key].append(module)
        found |= here
        wanted = wanted - here.keys()
    return found


def _readings(spellings: Spellings, regexes: Sequence[str], negates: bool) -> set[tuple[int, ...]]:
    """The different sets of modules that an entry may mean.

    A pattern is written for one spelling, so it is the first that it matches. One that negates matches most in
    a spelling that it was not written for, so it has a reading for each.
    """
    readings = set()
    for regex in regexes:
        match = re.compile(regex).match
        for names in spellings:
            if (modules := tuple(compress(range(len(names)), map(match, names)))) or negates:
                readings.add(modules)
                if not negates:
                    break
    return readings


def _verdict(entry: Mapping[str, Any], spellings: Spellings, index: Index, matched: set[int]) -> str:
    if "name" in entry:
        modules: Sequence[int] = index.get((entry["name"], entry["is_whole"]), ())
    else:
        try:
            readings = _readings(spellings, entry["regexes"], entry["negates"])
        except (re.error, RecursionError, OverflowError, ValueError, MemoryError) as error:
            return str(error) or "it needs too much memory"
        if len(readings) > 1:
            return AMBIGUOUS
        modules = next(iter(readings), ())
    matched.update(modules)
    return MATCHED if modules else UNMATCHED


def _lower_limit(kind: int, most: int) -> None:
    """The hard limit too, so that the process is killed with no core file."""
    hard = resource.getrlimit(kind)[1]
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(kind, (most, most))


def main() -> None:
    request = json.load(sys.stdin)
    _lower_limit(resource.RLIMIT_CPU, request["total_seconds"])
    _lower_limit(resource.RLIMIT_AS, _MOST_BYTES)
    spellings, lists = request["spellings"], request["lists"]
    wanted = {(entry["name"], entry["is_whole"]) for entries in lists for entry in entries if "name" in entry}
    index = _index(spellings, wanted)
    for entries in lists:
        matched: set[int] = set()
        for entry in entries:
            signal.setitimer(signal.ITIMER_PROF, request["entry_seconds"])
            print(json.dumps(_verdict(entry, spellings, index, matched)), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(list(matched)), flush=True)


if __name__ == "__main__":
    main()
