"""Carries out the step machine's decisions for any trainer that host.py can describe."""
