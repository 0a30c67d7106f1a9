"""Joins a study to a runner, for one task or a suite, within a time and in view of the user."""
