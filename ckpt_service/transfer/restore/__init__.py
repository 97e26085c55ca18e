"""Reading stored bytes into live tensors: plan, fetch, apply."""
