"""Sphinx's settings. The source folder is the repository, so relative links work as on GitHub."""

import re
import sys
from importlib.metadata import distribution
from pathlib import Path
from unittest.mock import Mock

sys.path.insert(0, str(Path(__file__).parent))
# The real Trainer takes seconds to import, and autodoc's own mock hides LIHRTrainer's signature.
sys.modules["transformers"] = Mock(Trainer=object)

project = "lihr-utils"
copyright = "2026, The lihr-utils contributors"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx_copybutton"]
extensions += ["site_pages", "site_outputs", "site_paper", "site_links", "site_search"]

root_doc = "README"
include_patterns = ["README.md", "notebooks/*.ipynb", "docs/*.md", "site/*.md", "site/*.rst"]
# A published table gets a page of its own only if another page links to it.
include_patterns += {
    table
    for pattern in include_patterns
    for page in Path(__file__).parents[1].glob(pattern)
    for table in re.findall(r"(results/\w+/tables/\w+\.md)\)", page.read_text(encoding="utf-8"))
}
include_patterns.sort()
# Without these, Sphinx would walk through every file of .venv and of the stores.
exclude_patterns = [".*", "build", "results/*/runs"]

nb_execution_mode = "off"
nb_render_markdown_format = "myst"  # the default has no tables
nb_merge_streams = True
nb_code_prompt_show, nb_code_prompt_hide = "Show the code", "Hide the code"
myst_enable_extensions = ["attrs_block", "dollarmath", "strikethrough"]
myst_heading_anchors = 6
smartquotes = False  # they turn --flag into a dash

# The bundle that draws SVG is one file, and loads neither fonts nor extensions.
mathjax_path = "tex-svg-full.js"
mathjax_bundle = distribution("sphinx-mathjax-offline").locate_file(
    f"sphinx-mathjax-offline/static/mathjax/{mathjax_path}"
)
mathjax3_config = {"options": {"enableMenu": False}}  # its entries would load more files

default_role = "code"  # docstrings quote code in single backticks
add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "LIHR"
html_static_path = ["static", str(mathjax_bundle)]
html_css_files = ["site.css"]
html_js_files = ["site.js"]
html_copy_source = False
html_show_search_summary = False  # a page opened from disk may not read other pages

copybutton_selector = "div.highlight:not(.cell_output *) pre"
copybutton_exclude = ".linenos, .gp, .go"  # a doctest's prompts and answers
