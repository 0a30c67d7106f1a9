"""The tasks that ship with the package: their data, models and layers."""
