"""The learner and its parts. Nothing here imports Ray."""
