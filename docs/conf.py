"""Sphinx settings. Build with: sphinx-build -W docs docs/_build"""

import shutil
from pathlib import Path

import skdtm

project = "skdtm"
release = skdtm.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "numpydoc",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build"]
default_role = "literal"
myst_heading_anchors = 3

autodoc_default_options = {"members": True, "inherited-members": "BaseEstimator"}
autodoc_typehints = "none"
templates_path = ["_templates"]
numpydoc_show_class_members = False
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "ignore_pattern": r"quickstart\.py",
    "within_subsection_order": "FileNameSortKey",
    "download_all_examples": False,
    "write_computation_times": False,
}

html_theme = "pydata_sphinx_theme"
html_title = project
html_show_copyright = html_show_sourcelink = False
html_sidebars = {"performance": [], "changelog": []}


def copy_pictures(app):
    """Redraw the pages' pictures from the gallery. They are kept so that a clone shows them too."""
    docs = Path(app.srcdir)
    for picture in docs.glob("images/*.png"):
        shutil.copy(docs / f"gallery/images/sphx_glr_plot_{picture.stem}_001.png", picture)


def setup(app):
    app.connect("builder-inited", copy_pictures, priority=900)
