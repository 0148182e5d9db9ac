"""Describes and traces a live module, and changes nothing in it."""
