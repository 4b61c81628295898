"""The sizes of notebooks 03, 04, 07 and 08. The defaults are those of `paper`."""

from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from lihr_utils.checks import known_name
from lihr_utils.methods import METHODS
from lihr_utils.settings import Settings, above_zero, at_least_zero, list_of, share, whole

Share = Annotated[float, Field(gt=0, le=1)]


class CurvatureSizes(Settings):
    examples: int = whole(1024, 2, 65_536)
    directions: int = whole(10, 2, 1000)
    measure_alpha: float = share(0.4)

    trace_every: int = whole(1000, 1, 10_000_000)
    llama_trace_every: int = whole(100, 1, 10_000_000)
    measure_sigma: float = at_least_zero(0.01)
    measure_alphas: list[Share] = list_of([0.1, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0], "numbers in (0, 1]")

    bound_steps: int = whole(128, 4, 1000)
    single_examples: int = whole(32, 2, 65_536)

    matrix_size: int = whole(1000, 10, 5000)
    matrix_steps: int = whole(100, 1, 5000)
    matrix_probes: int = whole(16, 1, 1000)
    matrix_seeds: int = whole(40, 2, 1000)
    matrix_products: list[Annotated[int, Field(ge=8, le=10_000)]] = list_of(
        [12, 24, 48, 100, 200], "whole numbers from 8 to 10,000"
    )
    spectrum_steps: int = whole(64, 4, 1000)
    spectrum_probes: int = whole(4, 1, 1000)
    coreset_batch: int = whole(32, 1, 65_536)
    coreset_fraction: float = share(0.1)

    population_lrs: list[Annotated[float, Field(gt=0)]] = list_of(
        [1e-4, 3e-4, 1e-3], "rates above 0"
    )
    population_decays: list[Annotated[float, Field(ge=0)]] = list_of(
        [0.3, 0.6], "numbers from 0 up"
    )
    population_methods: list[str] = list_of(["weight_decay", "sam", "lihr_rand"], "methods")
    population_seeds: list[Annotated[int, Field(ge=0)]] = list_of([0, 1, 2, 3], "whole numbers")
    population_steps: int = whole(5000, 1, 10_000_000)
    population_max_loss: float = above_zero(0.1)
    images: str | Path | None = Field(None, description="the path of an .npz file")
    image_train: int = whole(128, 2, 10_000_000)
    image_lrs: list[Annotated[float, Field(gt=0)]] = list_of(
        [1.5e-3, 2e-3, 3e-3, 4e-3, 6e-3, 8e-3, 12e-3], "rates above 0"
    )
    image_seeds: list[Annotated[int, Field(ge=0)]] = list_of([0, 1], "whole numbers")
    image_steps: int = whole(1200, 1, 10_000_000)
    image_batch: int = whole(32, 2, 65_536)
    image_min_accuracy: float = Field(0.99, ge=0, le=1, description="a number in [0, 1]")
    image_probes: int = whole(16, 2, 1000)
    image_noise: float = above_zero(0.3)
    sharpness_m: int = whole(256, 1, 65_536)
    rho_average: float = above_zero(0.05)
    rho_inf: float = above_zero(0.002)
    rho_2: float = above_zero(0.5)

    diagonal_models: int = whole(60, 3, 1000)
    diagonal_features: int = whole(200, 10, 2000)
    diagonal_examples: int = whole(80, 2, 2000)
    diagonal_steps: int = whole(20_000, 1, 10_000_000)

    @field_validator("population_methods")
    @classmethod
    def _spell_methods(cls, names: list[Any]) -> list[str]:
        return [known_name("method", name, METHODS) for name in names]

    # What the notebooks measure with, and so what the claims ledger looks for.

    @property
    def direction_settings(self) -> dict[str, Any]:
        return {
            "sigma": self.measure_sigma,
            "examples": self.examples,
            "directions": self.directions,
        }

    @property
    def bound_settings(self) -> dict[str, Any]:
        subsamples = {"examples": self.examples, "single_examples": self.single_examples}
        return subsamples | {"steps": self.bound_steps}

    @property
    def spectrum_settings(self) -> dict[str, Any]:
        coreset = {"batch_size": self.coreset_batch, "fraction": self.coreset_fraction}
        return coreset | {"steps": self.spectrum_steps, "probes": self.spectrum_probes}

    @property
    def ood_sharpness_settings(self) -> dict[str, Any]:
        counts = {"examples": self.examples, "m": self.sharpness_m, "probes": self.directions}
        radii = {"rho_average": self.rho_average, "rho_inf": self.rho_inf}
        return {**counts, "alpha": self.measure_alpha, **radii}

    @property
    def sharpness_settings(self) -> dict[str, Any]:
        return self.ood_sharpness_settings | {"rho_2": self.rho_2}

    @property
    def image_sharpness_settings(self) -> dict[str, Any]:
        own = {"probes": self.image_probes, "noise": self.image_noise}
        return self.ood_sharpness_settings | own

    @property
    def population(self) -> list[tuple[str, dict[str, Any]]]:
        """Methods and their settings. All share a split and a budget."""
        same = {"max_steps": self.population_steps, "fixed_budget": True, "split_seed": 0}
        choices = product(self.population_methods, self.population_lrs, self.population_decays)
        return [
            (method, {"lr": lr, "weight_decay": decay, **same}) for method, lr, decay in choices
        ]
