"""Checkpoints, logs and run directories on disk."""
