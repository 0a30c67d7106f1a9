"""This module is going."""

from steepest.contenders.contender import code_digest as code_digest
