"""The settings schema, and how flags, files, presets and stored runs combine."""
