"""The version of steepest. It is a part of what identifies a stored run."""

__version__ = "0.3.0"
