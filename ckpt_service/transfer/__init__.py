"""Moving bytes: from live tensors to buffers, and from storage to live tensors."""
