"""The side that submits tasks and gets their outcomes: `Cluster`, `connect`, and tasks inside tasks."""
