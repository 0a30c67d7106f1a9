"""A study's folder, and what it keeps there."""
