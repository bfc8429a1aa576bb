"""Turning calls, results and the user's code into bytes, and back."""
