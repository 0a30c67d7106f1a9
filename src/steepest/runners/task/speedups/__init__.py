"""Speed-ups that reach the plain loop's results, and the audit that each must pass."""
