"""Trains by running the user's own script, unedited. `inside` is the part that runs in the script's processes."""
