"""Execution on Ray: the cluster, the processes of a run, and their supervision."""
