"""Env handlers, preprocessing and the task registry. Nothing here imports torch or Ray."""
