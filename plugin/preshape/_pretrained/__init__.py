"""From a transformers model's name to its loaded stages, and back to a folder."""
