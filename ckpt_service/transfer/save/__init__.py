"""Copying live tensors into a keeper's buffers."""
