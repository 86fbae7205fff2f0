"""The agent: normalizers, encoders, heads and action distributions."""
