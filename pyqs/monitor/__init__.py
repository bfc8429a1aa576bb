"""Seeing what is happening: status, progress, the dashboard and profiles."""
