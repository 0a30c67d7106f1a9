"""Which runs come next. A design is pure: it has no torch, no clock and no store."""
