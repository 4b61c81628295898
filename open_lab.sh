#!/usr/bin/env bash
# Open the tour in JupyterLab. Arguments go to `jupyter lab`.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"
# JupyterLab serves nothing above its folder, and the notebooks link to ../docs/.
cd "$root"
export JUPYTER_CONFIG_PATH=$root/scripts/jupyter${JUPYTER_CONFIG_PATH:+:$JUPYTER_CONFIG_PATH}
exec "$python" -P -m jupyterlab --notebook-dir="$root" \
    --LabApp.default_url=/lab/tree/notebooks/00_tour.ipynb "$@"
