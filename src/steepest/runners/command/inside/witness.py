"""This module has a new name."""

from steepest.runners.command.inside.process_monitor import *  # noqa: F403
