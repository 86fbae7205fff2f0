"""Exporting agents as ONNX files and RLlib modules."""
