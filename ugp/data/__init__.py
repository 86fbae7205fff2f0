"""Rollouts, weights, and the buffers that hold experience."""
