"""Ultralytics' and Darknet's text files."""
