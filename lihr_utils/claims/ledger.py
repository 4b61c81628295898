"""Every claim beside our findings at two sizes, as tables and a figure."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lihr_utils.claims import curvature, language, sharpness, training
from lihr_utils.claims.evidence import Evidence
from lihr_utils.claims.rule import VERDICTS, Band, Claim, Effect
from lihr_utils.report.axes import key, mark_row_not_run
from lihr_utils.report.curvature_plots import BLUE, GREY, ORANGE
from lihr_utils.report.summaries import NOT_RUN
from lihr_utils.study.grid import hardware
from lihr_utils.study.intervals import UNDETERMINED, UNKNOWN, Finding
from lihr_utils.study.paper import NO_VALUE
from lihr_utils.study.study import Study
from lihr_utils.study.style import styled

TOPICS = {
    "training": training,
    "language": language,
    "curvature": curvature,
    "sharpness": sharpness,
}
_SHOWN_SHARES = (-1.0, 2.0)
_SMALL_LABEL: dict[str, Any] = {"size": 8, "ha": "center", "va": "center"}


class Row:
    """A claim's findings, the full size first. The largest size that has one gives the verdict."""

    def __init__(self, claim: Claim, sizes: Sequence[Evidence]) -> None:
        self.claim = claim
        self.findings = {size: size.find(claim.measure) for size in sizes}
        self.verdicts = {size: claim.verdict(f, size.name) for size, f in self.findings.items()}
        self.basis = next((size for size, found in self.findings.items() if found), None)
        self.verdict = self.verdicts[self.basis] if self.basis else NOT_RUN
        self.other_readings = self._other_readings()

    def _other_readings(self) -> list[str]:
        """Name each size or reading under which the verdict would be another."""
        claim, notes, tried = self.claim, [], set()
        for size, own in self.verdicts.items():
            if own not in (self.verdict, NOT_RUN):
                notes.append(f"At {size.name}: {own}.")
            for reading, arguments in claim.readings.items() if own != NOT_RUN else ():
                found = size.find(claim.measure, **arguments)
                tried |= {reading} if found else set()
                if found and (other := claim.verdict(found, size.name)) != own:
                    notes.append(
                        f"At {size.name}, with {reading}: {other}, {found.text(claim.write)}."
                    )
        if self.basis:
            notes += [
                f"Not tried with {reading}." for reading in claim.readings if reading not in tried
            ]
        return notes

    def ours(self) -> dict[str, str]:
        cells = {
            f"Ours at {size.name}": found.text(self.claim.write) if found else NOT_RUN
            for size, found in self.findings.items()
        }
        return cells | {"Verdict": self.verdict + (f", at {self.basis.name}" if self.basis else "")}

    def cells(self) -> dict[str, str]:
        claim = self.claim
        return {
            "Claim": f"{claim.name}. {claim.quantity}{_band_text(claim)}",
            "The text says": claim.says,
            "Its tables give": claim.tables,
            **self.ours(),
            "Other readings": " ".join(self.other_readings) or NO_VALUE,
        }


def _band_text(claim: Claim) -> str:
    if not isinstance(band := claim.test, Band):
        return ""
    lower = f"from {claim.write(band.low)} " if math.isfinite(band.low) else "up "
    return f" (holds {lower}to {claim.write(band.high)})"


class Ledger:
    """`paper` beside the study's own profile, or beside `small` if that is `paper` too."""

    def __init__(self, study: Study) -> None:
        self.study = study
        reduced = study.published("small") if study.profile.name == "paper" else study
        self.sizes = [Evidence(study.published("paper")), Evidence(reduced)]
        self.claims = {c.name: (topic, c) for topic, own in TOPICS.items() for c in own.claims()}
        self._rows: dict[str, Row] = {}

    def row(self, name: str) -> Row:
        if name not in self._rows:
            self._rows[name] = Row(self.claims[name][1], self.sizes)
        return self._rows[name]

    def rows(self, topic: str | None = None) -> list[Row]:
        return [self.row(name) for name, (own, _) in self.claims.items() if topic in (None, own)]

    def table(self, topic: str) -> pd.DataFrame:
        return pd.DataFrame(row.cells() for row in self.rows(topic))

    def provenance(self) -> str:
        """Name the hardware of the runs that have been looked at."""
        parts = [
            f"{size.name} trained on {hardware(list(size.used_runs.values()))}"
            for size in self.sizes
            if size.used_runs
        ]
        return "; ".join(["seeds as in each row", *parts])

    def list_sources(self, name: str) -> None:
        """List what the rows so far rest on, so that `lihr publish` promotes it with them."""
        (own,) = (size for size in self.sizes if size.study is self.study)
        files = sorted(path.as_posix() for path in own.used_measurements)
        self.study.list_runs(name, list(own.used_runs.values()))
        self.study.list_measurements(name, pd.DataFrame({"file": files}))

    def tally(self) -> str:
        counts = Counter(row.verdict for row in self.rows())
        each = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
        return f"Of {len(self.claims)} claims: {each}."


def _draw_share(axes: Axes, share: Finding, height: float, shade: str) -> None:
    left, right = _SHOWN_SHARES
    ends = [min(max(end, left), right) for end in (share.low, share.high)]
    axes.plot(ends, [height] * 2, color=shade, lw=1.2)
    for edge, marker, passed in ((left, "<", share.low < left), (right, ">", share.high > right)):
        if passed:
            axes.plot(edge, height, marker, color=shade, mfc="white", ms=5)
    # A censored run or the edge of the plot leaves a bound, and an arrow says so.
    least, most = share.least, share.most
    if least > right or most < left:
        marks = [(right, ">") if least > right else (left, "<")]
    elif least == most:
        marks = [(least, "o")]
    else:
        marks = [(x, marker) for x, marker in ((least, ">"), (most, "<")) if left <= x <= right]
    for x, marker in marks:
        axes.plot(x, height, marker, color=shade, ms=5)


@styled
def effects_plot(ledger: Ledger) -> Figure:
    """Each claimed effect on one scale, where 0 is none and 1 is the paper's."""
    rows = [row for row in ledger.rows() if isinstance(row.claim.test, Effect)]
    figure = Figure((10, 1.2 + 0.27 * len(rows)), layout="constrained")
    axes, shades = figure.subplots(), dict(zip(ledger.sizes, (BLUE, ORANGE), strict=True))
    left, right = _SHOWN_SHARES
    for y, row in enumerate(rows):
        assert isinstance(row.claim.test, Effect)
        for (size, found), height in zip(row.findings.items(), (y - 0.17, y + 0.17), strict=True):
            if found and (found.least, found.most) == UNKNOWN:
                axes.text(0.5, height, UNDETERMINED, color=shades[size], **_SMALL_LABEL)
            elif found:
                _draw_share(axes, row.claim.test.as_share(found), height, shades[size])
        if row.basis is None:
            mark_row_not_run(axes, y)
    for x in (0, 1):
        axes.axvline(x, color=GREY, lw=0.8, zorder=0)
    labels = [f"{row.claim.name}. {row.claim.quantity}" for row in rows]
    axes.set_yticks(range(len(rows)), labels, size=8)
    axes.set_xticks([-1, 0, 1, 2], ["the\nopposite", "no\neffect", "the\npaper's", "twice\nthat"])
    axes.set(xlim=(left - 0.05, right + 0.05), ylim=(len(rows) - 0.4, -0.6))
    axes.grid(axis="y")
    keys = [
        key(f"ours at {size.name}, with its 95% interval", shade, marker="o", ms=5)
        for size, shade in shades.items()
    ]
    keys.append(key("the estimate lies beyond", marker=">", ls="", ms=5))
    keys.append(key("the interval goes on", marker=">", ls="", mfc="white", ms=5))
    figure.legend(handles=keys, loc="outside lower center", ncols=4)
    return figure
