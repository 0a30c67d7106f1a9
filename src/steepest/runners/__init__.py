"""How runs are trained. A runner knows nothing of why."""
