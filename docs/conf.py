"""The site: `make docs`. Its sources are the Markdown pages as they stand, from the repository's root."""

project = "ckpt-service"
extensions = ["myst_parser"]
root_doc = "docs/contents"
include_patterns = ["README.md", "docs/*", "deploy/README.md"]
myst_heading_anchors = 3
html_theme = "furo"
html_title = project
