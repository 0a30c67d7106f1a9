"""A folder of image files as labelled pixels."""
