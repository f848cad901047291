"""Finds a checkpoint, identifies it and fills a model from it."""
