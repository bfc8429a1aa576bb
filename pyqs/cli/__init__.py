"""The five commands: parse, call, print."""
