"""A study: the design that decides its runs, and the store that keeps their outcomes."""
