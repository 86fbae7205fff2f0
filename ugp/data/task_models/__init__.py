"""Models of what a task's transitions look like, which do not depend on the agent's weights."""
