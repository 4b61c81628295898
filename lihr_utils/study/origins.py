"""Where a figure or table comes from: its profile and seeds, and what is missing."""

from collections.abc import Sequence
from typing import TypeAlias

import pandas as pd

from lihr_utils.study.frames import NOT_RUN

Origin: TypeAlias = pd.DataFrame | Sequence[pd.DataFrame] | str
NOTHING_RUN = f"{NOT_RUN} at all"


def by_profile(origin: Origin, default: str) -> dict[str, str]:
    """Describe the runs and measurements of each profile that has a part in these frames."""
    if isinstance(origin, str):
        return {default: origin}
    frames: list[pd.DataFrame] = [origin] if isinstance(origin, pd.DataFrame) else list(origin)
    for frame in frames:
        if not isinstance(frame, pd.DataFrame) or not {"id", "seed", "status"} <= set(frame):
            raise ValueError(
                "origin must be a text, or frames from Study.runs or Study.measure with their "
                "columns id, seed and status."
            )
    columns = ["id", "profile", "seed", "status", "replicate"]
    rows = pd.concat([frame.reindex(columns=columns).astype(object) for frame in frames])
    rows = rows[rows["status"] != "trivial"]
    groups = rows.groupby(rows["profile"].fillna(default).to_numpy(), sort=False)
    return {str(profile): _describe(own) for profile, own in groups} or {default: NOTHING_RUN}


def _describe(rows: pd.DataFrame) -> str:
    seeds = sorted(set(rows["seed"].astype(int)))
    parts = [f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"]
    if (rows["status"] == NOT_RUN).all():
        return f"{parts[0]}; {NOTHING_RUN}"
    is_measurement = rows["replicate"].notna()
    runs, measurements = rows[~is_measurement].drop_duplicates("id"), rows[is_measurement]
    if missing := (runs["status"] == NOT_RUN).sum():
        parts.append(f"{missing} of {len(runs)} runs {NOT_RUN}")
    status = measurements["status"]
    made = measurements[~status.isin([NOT_RUN, "diverged"])]
    shares = {
        NOT_RUN: status == NOT_RUN,
        "lost to diverged runs": status == "diverged",
        "made on retrained weights that depart from the record": made["replicate"].astype(bool),
    }
    parts += [
        f"{which.sum()} of {len(which)} measurements {what}"
        for what, which in shares.items()
        if which.any()
    ]
    return "; ".join(parts)
