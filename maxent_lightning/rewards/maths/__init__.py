"""Deciding whether a final answer equals the gold."""
