"""Trains a `Task` in our own loop."""
