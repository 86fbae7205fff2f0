"""The What & How framework (He et al., 2020): continual learning with no task labels."""
