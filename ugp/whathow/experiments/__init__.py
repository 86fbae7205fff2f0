"""The experiments of He et al., and the baselines that they compare What & How with."""
