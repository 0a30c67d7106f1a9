"""Shows an analysis as terminal text, an offline page, figures and exported files."""
