"""Rollout collection, action selection and episode evaluation. Nothing here imports Ray."""
