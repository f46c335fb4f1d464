"""The backend: its groups, their options, its listeners, and the core that runs its calls."""

BACKEND = "fakepg"
