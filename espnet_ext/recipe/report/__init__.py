"""Results as JSON, Markdown, LaTeX and HTML."""
