"""Puts the user's objects back as they were, so that nothing passes between runs or from scoring into training."""
