"""Stages of exported models: their modules, their weights and their tied parameters."""
