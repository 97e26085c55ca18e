"""The tensors of a module, under the names that they had before any wrapper."""
