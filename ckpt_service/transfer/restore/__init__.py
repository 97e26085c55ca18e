"""Reading stored bytes into live tensors: plan the reads, fetch the bytes, and put them in place."""
