"""The `lihr` command: its flags and its exit status."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence

from lihr_utils.cli import commands
from lihr_utils.cli.sources import NotebookError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lihr", description="Reproduce the LIHR paper.")
    verbs = "{run,train,status,first-minutes,merge,publish}"
    choices = parser.add_subparsers(required=True, metavar=verbs)

    def add_command(name: str, act: Callable[..., None], purpose: str) -> argparse.ArgumentParser:
        command = choices.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.set_defaults(command=act)
        return command

    purpose = "Train what is missing, and draw every figure and table."
    run = add_command("run", commands.run_notebooks, purpose)
    _add_profile(run, changes=True)
    training = run.add_mutually_exclusive_group()
    training.add_argument(
        "--no-train", dest="train", action="store_false", help="draw from stored runs alone"
    )
    _add_training(run, training)

    purpose = "Train and measure what is missing, without Jupyter, and draw nothing."
    train = add_command("train", commands.train_without_notebooks, purpose)
    _add_profile(train, changes=True)
    _add_training(train, train)
    _add_time_limit(train, None)

    purpose = "On a new GPU: test it, time it, train the most telling runs, and pack the results."
    first = add_command("first-minutes", commands.use_first_minutes, purpose)
    _add_time_limit(first, 9)
    add = first.add_argument
    add("--archive", default="lihr-runs.zip", metavar="FILE", help="default: lihr-runs.zip")
    add("--profile", default="paper", metavar="NAME|FILE", help="default: paper")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if any)")
    add("--results", metavar="DIR", help="use DIR in place of results/")

    purpose = "Count the runs that are done, running, queued, failed and remaining."
    _add_profile(add_command("status", commands.show_status, purpose), changes=True)

    purpose = "Copy finished runs from other stores into one, overwriting nothing."
    merge = add_command("merge", commands.merge_stores, purpose)
    merge.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a store, results/<profile> or a .zip"
    )
    target = merge.add_mutually_exclusive_group(required=True)
    target.add_argument("--profile", metavar="NAME|FILE", help="into this profile's store")
    target.add_argument("--into", metavar="STORE", help="into this folder")
    merge.add_argument("--results", metavar="DIR", help="use DIR in place of results/")

    purpose = "Redraw a profile, and copy its results into the files that git tracks."
    _add_profile(add_command("publish", commands.publish_results, purpose), changes=False)
    return parser


def _add_profile(command: argparse.ArgumentParser, changes: bool) -> None:
    command.add_argument(
        "--profile",
        default="quick",
        metavar="NAME|FILE",
        help="smoke, quick (the default), small, paper, or a YAML file",
    )
    command.add_argument("--only", metavar="01,02", help="these notebooks alone")
    command.add_argument("--results", metavar="DIR", help="use DIR in place of results/")
    if changes:
        command.add_argument(
            "-p",
            dest="parameters",
            nargs=2,
            action="append",
            default=[],
            metavar=("NAME", "VALUE"),
            help="change a setting of the profile, as in -p lr 3e-4 -p seeds [0,1]",
        )


def _add_time_limit(command: argparse.ArgumentParser, default: float | None) -> None:
    purpose = f"stop after so long; the next call goes on (default: {default or 'none'})"
    command.add_argument(
        "--time-limit", type=float, default=default, metavar="MINUTES", help=purpose
    )


def _add_training(command: argparse.ArgumentParser, choice: argparse._ActionsContainer) -> None:
    choice.add_argument("--fresh", action="store_true", help="train again; delete no record")
    add = command.add_argument
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if any)")
    add("--workers", type=int, metavar="N", help="runs at a time (default: all CPUs)")
    add(
        "--backend",
        default="local",
        metavar="NAME|FILE",
        help="local (the default), stack, gpus, slurm, or one with settings: a YAML file, or "
        "'{name: slurm, partition: gpu}'",
    )


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        options.command(options)
    except (ValueError, OSError, NotebookError, commands.IncompleteError) as error:
        print(f"lihr: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        message = f"interrupted. Finished runs are kept; {commands.how_to_resume(options)}."
        print(f"\nlihr: {message}", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0
