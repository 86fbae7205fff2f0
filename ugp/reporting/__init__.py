"""Output for people: TensorBoard events, progress, tables, figures, HTML and video."""
