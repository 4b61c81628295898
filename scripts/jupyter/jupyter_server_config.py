"""What open_lab.sh adds to your own settings of JupyterLab."""

from typing import Any


def drop_python_version(model: dict[str, Any], **_: Any) -> None:
    """The kernel writes its version into a notebook, so that merely opening one would change it."""
    if model["type"] == "notebook" and "jupytext" in model["content"]["metadata"]:
        model["content"]["metadata"].pop("language_info", None)


get_config().ContentsManager.pre_save_hook = drop_python_version  # noqa: F821 (Jupyter defines it)
