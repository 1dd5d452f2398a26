"""The front ends. Each turns one kind of user's call into ops for the planner."""
