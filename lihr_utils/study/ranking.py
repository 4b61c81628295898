"""The sharpness poster's question, put to anyone's checkpoints: does sharpness rank them?"""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lihr_utils.checks import unknown_name
from lihr_utils.study import style
from lihr_utils.study.correlation import kendall

MEASURES = {
    "trace": "trace",
    "invariant_trace": "invariant trace",
    "average": "average case",
    "average_normalised": "average case, normalised",
    "worst_inf": "worst case L∞",
    "worst_inf_normalised": "worst case L∞, normalised",
    "weight_norm": "weight norm",
}
Columns = Iterable[str] | Mapping[str, str]


@dataclass(frozen=True, eq=False)
class SharpnessStudy:
    """Ranks the models in `measures`, a frame with a row for each, such as one that you saved.

    Each of `columns` is set `against` each of those others: over all models if `overall`, and
    within each value of the column `by`. Both may map their columns to labels. `columns` defaults
    to those that `sharpness_study` measures.
    """

    measures: pd.DataFrame
    against: Columns = "error"
    _: KW_ONLY
    columns: Columns | None = None
    by: str | None = None
    overall: bool = True

    def __post_init__(self) -> None:
        if not self._ranked:
            raise ValueError(f"columns={self.columns!r}: must name a measure's column.")
        for name in [*self._ranked, *_labelled(self.against), *filter(None, [self.by])]:
            if name not in self.measures:
                raise unknown_name("column", name, map(str, self.measures.columns))

    @property
    def _ranked(self) -> dict[str, str]:
        found = {name: label for name, label in MEASURES.items() if name in self.measures}
        return found if self.columns is None else _labelled(self.columns)

    @cached_property
    def correlations(self) -> pd.DataFrame:
        """Kendall's `tau` and its 95% interval, for each target, group and measure."""
        groups = [("All", self.measures)] * self.overall
        groups += list(self.measures.groupby(self.by, sort=False)) if self.by else []
        rows = []
        for against in _labelled(self.against):
            for group, own in groups:
                for column, label in self._ranked.items():
                    found = kendall(own[column], own[against])
                    count = int((own[column].notna() & own[against].notna()).sum())
                    text = str(found) if count else "not run"
                    numbers = found.tau, found.low, found.high
                    rows.append([against, group, count, label, *numbers, text])
        names = ["against", "group", "models", "measure", "tau", "low", "high", "text"]
        return pd.DataFrame(rows, columns=names)

    @style.styled
    def plot(self) -> Figure:
        """Draw each τ as a dot on its interval, with a panel a target and a colour a group."""
        targets, labels = _labelled(self.against), list(self._ranked.values())
        count = self.correlations["group"].nunique()
        height = 1 + len(labels) * (0.15 + 0.11 * count)
        figure, axes = style.panels(len(targets), height, across=4)
        for index, (ax, against) in enumerate(zip(axes, targets, strict=True)):
            taus = self.correlations[self.correlations["against"] == against]
            for rank, (group, own) in enumerate(taus.groupby("group", sort=False)):
                rows = np.arange(len(labels)) + 0.7 * ((rank + 0.5) / count - 0.5)
                ax.hlines(rows, own["low"], own["high"], color=f"C{rank}")
                marker, name = "osD^v"[rank % 5], style.plain(str(group))
                ax.plot(own["tau"], rows, marker, ms=5, color=f"C{rank}", label=name)
            ax.axvline(0, color="grey", lw=0.8)
            ax.set_yticks(range(len(labels)), [] if index % 4 else map(style.plain, labels))
            ax.set(title=style.plain(targets[against]), xlabel="Kendall's τ", xlim=(-1.05, 1.05))
            ax.set(xticks=[-1, -0.5, 0, 0.5, 1], ylim=(len(labels) - 0.5, -0.5))
            ax.xaxis.set_major_formatter(lambda value, _: f"{value:g}".replace("-", "−"))
        if count > 1:
            figure.legend(handles=axes[0].lines[:count], loc="outside upper center", ncols=5)
        return figure


def _labelled(columns: Columns) -> dict[str, str]:
    if isinstance(columns, Mapping):
        return dict(columns)
    return {name: name for name in ([columns] if isinstance(columns, str) else columns)}
