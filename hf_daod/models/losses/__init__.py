"""Matching queries to boxes, and each family's loss on the matches."""
