#!/usr/bin/env bash
# Lint, check types, and run the tests, which execute every notebook. Arguments go to pytest.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"
cd "$root"
"$python" -m ruff check .
"$python" -m ruff format --check .
"$python" -m mypy
# The tests start many processes, so each gets one thread and a quick start.
unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1 PYTHONPATH="$root/tests/startup${PYTHONPATH:+:$PYTHONPATH}"
# Three workers fill two cores, since some tests only wait for Slurm or a kernel.
"$python" -m pytest --numprocesses 3 --dist worksteal "$@"
