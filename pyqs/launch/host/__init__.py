"""What runs on an SSH host, or where `sbatch` is. Like the node's code, it needs nothing installed."""
