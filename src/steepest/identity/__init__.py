"""What decides a run's result, and its hash."""
