"""Retention methods, and the penalty, Fisher and distillation that they are built from."""
