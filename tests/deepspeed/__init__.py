"""Live DeepSpeed engines, on ranks of their own."""
