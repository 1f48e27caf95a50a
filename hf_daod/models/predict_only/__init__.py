"""Detectors that are run but not trained."""
