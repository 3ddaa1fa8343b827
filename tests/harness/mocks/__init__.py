"""Servers that single suites add to the world."""
