"""The optimizers of a study: what they are called, what is searched in them, and how one is built for a model."""
