"""Runs searches. `search` is one from start to end, and `runner` takes many to the cards that there are."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """Importing this package makes it the attribute `mmatune.tune`, which is also the public function's name."""

    @property
    def __wrapped__(self) -> Any:
        return import_module("mmatune.api").tune

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__wrapped__(*arguments, **options)


sys.modules[__name__].__class__ = _CallablePackage
