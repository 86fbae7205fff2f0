"""Studies: arms of phases, run over seeds, and their transfer and forgetting metrics."""
