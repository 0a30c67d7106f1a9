"""This module has a new name."""

from steepest.runners.command.inside.step_log import *  # noqa: F403
