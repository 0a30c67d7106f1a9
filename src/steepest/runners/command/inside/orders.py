"""This module has a new name."""

from steepest.runners.command.inside.protocol import *  # noqa: F403
