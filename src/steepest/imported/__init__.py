"""Runs that were made elsewhere: from a table to a verdict and a report."""
