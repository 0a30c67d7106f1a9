"""Faster ways to the plain loop's results, and the audit that each must pass."""
