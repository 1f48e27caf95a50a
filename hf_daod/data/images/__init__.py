"""Decoding images, and telling which are copies of each other."""
