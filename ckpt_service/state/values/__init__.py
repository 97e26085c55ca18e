"""Nested values to bytes and back: torch's objects, instances of classes, and tensors that become pieces."""
