"""Carrying optimisers: their rules, their moments, and a check of a user's own."""
