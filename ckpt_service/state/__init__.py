"""Live training objects to pieces and values, and back."""
