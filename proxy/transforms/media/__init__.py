"""Reduce the size of inline images, audio and video."""
