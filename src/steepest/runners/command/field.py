"""This module has a new name."""

from steepest.runners.command.optimizers import *  # noqa: F403
