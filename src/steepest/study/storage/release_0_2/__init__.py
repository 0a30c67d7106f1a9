"""The verdict of the default design of release 0.2, which only the folders of that release need."""
