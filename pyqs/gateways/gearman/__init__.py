"""The Gearman protocol."""
