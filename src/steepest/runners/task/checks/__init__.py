"""Probes before the first run: they find mistakes, and say what the task and its optimizers are and cost."""
