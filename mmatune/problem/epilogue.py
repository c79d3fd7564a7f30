"""What is done to a product on its way out, and the activations, each with its float64 reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mmatune.isa.types import Floats

Scales = Literal["none", "tensor", "row", "block"]


@dataclass(frozen=True)
class Activation:
    """A function of each element. Its PTX is in `codegen/epilogue/activations.py`, under the same name.

    `reference` is the function in float64. It rises, or falls to a least value at `minimum_at` and then rises.
    `error` bounds a kernel's own error, as a share of the argument's size. `instructions` is for the cost model.
    """

    name: str
    title: str
    reference: Callable[[Floats], Floats]
    instructions: int
    minimum_at: float = -np.inf
    error: float = 0.0
    on_integers: bool = False

    def bounds(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The least and the most that a right kernel gives for an argument between these."""
        least = self.reference(np.clip(self.minimum_at, low, high))
        most = np.maximum(self.reference(low), self.reference(high))
        slack = self.error * np.maximum(np.abs(low), np.abs(high)) if self.error else 0
        return least - slack, most + slack


RELU = Activation("relu", "ReLU", lambda x: np.maximum(x, 0), instructions=1, on_integers=True)
ACTIVATIONS = {each.name: each for each in (RELU,)}


@dataclass(frozen=True)
class Epilogue:
    """activation(alpha * scaled sums + beta * addend + bias), worked out in `work_type` and then cast."""

    work_type: str
    scales: Scales
    alpha: float
    beta: float
    bias: bool
    activation: Activation | None

    @property
    def is_identity(self) -> bool:
        """Whether the output is the product and nothing more."""
        return self.alpha == 1 and self.scales == "none" and not (self.beta or self.bias or self.activation)

    @property
    def loads_vectors(self) -> bool:
        """Whether it reads something for each row, column or element of the output."""
        return bool(self.beta or self.bias or self.scales == "row")

    @property
    def remarks(self) -> list[str]:
        """For people."""
        steps = {
            f"{self.scales} scales": self.scales != "none",
            f"alpha {self.alpha:g}": self.alpha != 1,
            f"beta {self.beta:g}": self.beta != 0,
            "bias": self.bias,
        }
        remarks = [remark for remark, is_done in steps.items() if is_done]
        return [*remarks, self.activation.title] if self.activation else remarks
