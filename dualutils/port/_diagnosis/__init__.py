"""Saying why two paired models differ."""
