"""Each family's module has its subclass of `FamilySearch`, as `SEARCH`."""

from collections.abc import Mapping

from mmatune.isa.families import declared_in
from mmatune.search.families.base import FamilySearch

SEARCHES: Mapping[str, type[FamilySearch]] = declared_in(__name__, "SEARCH")
