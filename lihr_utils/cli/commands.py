"""What the `lihr` command's verbs do. Each imports what it needs, since `train` has no Jupyter."""

import sys
import time
from argparse import Namespace
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import loky

from lihr_utils.backends import Slurm, open_backend
from lihr_utils.checks import is_finite_number, positive_number, unknown_name
from lihr_utils.cli.side_by_side import can_run_side_by_side, side_by_side
from lihr_utils.cli.sources import notebook_sources
from lihr_utils.profiles import SETTINGS, Profile, load_profile
from lihr_utils.reading import parse_yaml
from lihr_utils.runs import merging
from lihr_utils.runs.interrupts import OutOfTimeError, time_limit
from lihr_utils.runs.machine import checkout, resolve_device
from lihr_utils.runs.preflight import check_runnable
from lihr_utils.runs.progress import duration
from lihr_utils.runs.store import open_store
from lihr_utils.study.folders import Folders, result_folders

PUBLISHABLE = ["quick", "small", "paper"]
_LANGUAGE_NOTEBOOKS = ("05", "06")
_PARAMETERS = ["profile", "train", "device", "workers", "results", "fresh_since", "backend"]
"""Those of a notebook that a flag sets, and `-p` too."""
_LOOKING = {"train": False, "fresh": False, "device": "cpu", "workers": None, "backend": "local"}


class IncompleteError(Exception):
    """A part of the work could not be done. The rest is stored."""


def _checked(options: Namespace) -> tuple[Profile, list[Path], dict[str, Any]]:
    """Return the profile, the notebooks and their parameters, or refuse before anything runs."""
    overrides = {}
    options.fresh_since = time.time() if options.fresh else 0.0
    for name, text in options.parameters:
        if name not in SETTINGS + _PARAMETERS:
            raise unknown_name("parameter", name, SETTINGS + _PARAMETERS)
        if not text.strip():
            raise ValueError(f"-p {name} has an empty value.")
        as_text = name in ("profile", "results", "backend")
        value = text if as_text else parse_yaml(text, f"-p {name}")
        if name in _PARAMETERS:
            setattr(options, name, value)
        else:
            overrides[name] = value
    if not isinstance(options.train, bool):
        raise ValueError(f"train={options.train!r}: must be true or false.")
    if not is_finite_number(options.fresh_since) or options.fresh_since > time.time():
        raise ValueError(f"fresh_since={options.fresh_since!r}: must be a POSIX time in the past.")
    if options.backend.lstrip().startswith("{"):
        options.backend = parse_yaml(options.backend, "--backend")
    profile, sources = load_profile(options.profile, overrides), notebook_sources(options.only)
    backend = open_backend(options.backend, options.device, options.workers)
    if options.train:
        if isinstance(backend, Slurm):
            backend.check(result_folders(profile.name, options.results).store())
        check_runnable(profile.sample_configs(), backend.device)
        if any(source.stem[:2] in _LANGUAGE_NOTEBOOKS for source in sources):
            check_runnable(profile.language_configs(), backend.device)
    parameters = {name: getattr(options, name) for name in _PARAMETERS}
    return profile, sources, parameters | {"overrides": overrides}


def run_notebooks(options: Namespace) -> None:
    profile, sources, parameters = _checked(options)
    folders = result_folders(profile.name, options.results)
    _execute_all(sources, folders, parameters)
    for kind in ("figures", "tables", "notebooks"):
        print(f"{kind.capitalize() + ':':11}{getattr(folders, kind)}")


def train_without_notebooks(options: Namespace) -> None:
    from lihr_utils.cli.headless import train_profile

    options.train = True
    profile, sources, parameters = _checked(options)
    if not options.train:
        raise ValueError("train=False: `lihr status` looks without training.")
    try:
        with time_limit(_seconds(options.time_limit)):
            errors = train_profile(sources, parameters)
    except OutOfTimeError:
        print(f"The time is up. Finished runs are kept; {how_to_resume(options)}.")
        return
    if errors:
        raise IncompleteError(f"{len(errors)} failure(s); the rest is stored. {errors[0]}")
    print(f"All is stored in {result_folders(profile.name, options.results).runs}")


def _seconds(minutes: float | None) -> float | None:
    if minutes is None:
        return None
    positive_number("--time-limit", minutes)
    return 60 * minutes


def how_to_resume(options: Namespace) -> str:
    since = getattr(options, "fresh_since", 0)
    how = f" with `-p fresh_since {since!r}` in place of --fresh" if since else ""
    return f"to resume, run again{how}"


def use_first_minutes(options: Namespace) -> None:
    from lihr_utils.cli.first_minutes import first_minutes

    profile, archive = load_profile(options.profile), Path(options.archive).expanduser()
    folders, device = result_folders(profile.name, options.results), resolve_device(options.device)
    outcomes = first_minutes(profile, folders, device, _seconds(options.time_limit) or 0, archive)
    for stage, outcome in outcomes.items():
        print(f"{stage}: {outcome}")
    print(f"Take {archive} home, and give it to `lihr merge`. Another call goes on from here.")
    if failed := [stage for stage, outcome in outcomes.items() if outcome.startswith("failed")]:
        raise IncompleteError(f"These failed: {', '.join(failed)}. The archive has the report.")


def show_status(options: Namespace) -> None:
    from lihr_utils.cli.status import status_text

    _, sources, parameters = _checked(Namespace(**_LOOKING, **vars(options)))
    print(status_text(sources, parameters | {"train": False}))


def merge_stores(options: Namespace) -> None:
    if options.profile is not None:
        store = result_folders(load_profile(options.profile).name, options.results).store()
    elif options.results is not None:
        raise ValueError("--results goes with --profile; --into names the store itself.")
    else:
        store = open_store(options.into)
    counts: Counter[str] = Counter()
    with merging.folders_in([Path(name).expanduser() for name in options.sources]) as folders:
        for folder, outcome in merging.merge(folders, store):
            counts[kind := outcome.partition(":")[0]] += 1
            if kind in merging.LEFT_OUT:
                print(f"Left out {folder}, which is {outcome}.", file=sys.stderr)
    tally = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    print(f"Runs merged into {store.root}: {tally or 'none'}.")
    if left := sum(counts[kind] for kind in merging.LEFT_OUT):
        raise IncompleteError(f"{left} run(s) were left out. It is safe to merge again.")


def publish_results(options: Namespace) -> None:
    from lihr_utils.cli import publish

    if (project := checkout()) is None:
        raise ValueError("publish writes into a checkout of the project, and this is not one.")
    if (profile := load_profile(options.profile).name) not in PUBLISHABLE:
        raise ValueError(f"profile={options.profile!r}: must be one of {', '.join(PUBLISHABLE)}.")
    sources, folders = notebook_sources(options.only), result_folders(profile, options.results)
    # Redrawing first keeps out whatever was drawn under changed settings.
    since = time.time()
    parameters = {"profile": profile, "results": options.results, "train": False, "fresh_since": 0}
    _execute_all(sources, folders, parameters)
    ids, missing = publish.listed_runs(folders, sources)
    # `quick` takes minutes, so a gap in it is an oversight.
    if missing and not (ids and folders.tracked):
        raise ValueError(
            f"Profile {profile} lacks {len(missing)} run(s). Try `lihr run --profile {profile}`."
        )
    if missing:
        print(f'{len(missing)} run(s) are not stored, and are published as "not run".')
    if folders.tracked:
        print(f"Published {publish.publish_runs(folders, ids)} new run(s).")
        print(f"Published {publish.publish_measurements(folders, sources)} new measurement(s).")
        print(f"Published {publish.publish_tables(folders, since)} table file(s).")
    own = [source for source in sources if publish.own_profile(source) == profile]
    if own:
        print(f"Published {publish.publish_figures(folders, project, since)} figure file(s).")
    for source in own:
        publish.publish_notebook(folders.notebooks / f"{source.stem}.ipynb", source)
    print(f"Published {len(own)} notebook(s) whose parameters cell names {profile}.")
    print("Review the changes with `git status`, then commit.")


def _execute_all(sources: list[Path], folders: Folders, parameters: dict[str, Any]) -> None:
    from lihr_utils.cli.executing import execute

    folders.notebooks.mkdir(parents=True, exist_ok=True)

    def run(source: Path) -> None:
        execute(source, folders.notebooks, parameters)

    def announce(source: Path, news: str) -> None:
        print(f"== {source.stem} {news}", flush=True)

    at_once = min(parameters.get("workers") or len(sources), len(sources), loky.cpu_count())
    if not parameters["train"] and at_once > 1 and can_run_side_by_side():
        print(f"Drawing {len(sources)} notebooks of {folders.home.name}, side by side.", flush=True)
        # The later notebooks are the longer ones, and would leave a core idle at the end.
        with closing(side_by_side(run, sources[::-1], at_once)) as endings:
            for source, printed, seconds in endings:
                announce(source, f"took {duration(seconds)}")
                print(printed, end="", file=sys.stderr, flush=True)
        return
    for source in sources:
        announce(source, f"({folders.home.name})")
        start = time.monotonic()
        run(source)
        announce(source, f"took {duration(time.monotonic() - start)}")
