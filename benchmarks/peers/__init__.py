"""One script per peer: `python -m benchmarks.peers.NAME throughput|score GAME SEED DIRECTORY`."""
