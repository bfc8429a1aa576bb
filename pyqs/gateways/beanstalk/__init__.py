"""The beanstalkd protocol."""
