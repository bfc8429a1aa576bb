"""Real servers for tests. Import the fixtures that you need into a conftest.py or a test module."""
