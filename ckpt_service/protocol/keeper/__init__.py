"""The keeper, which holds a rank's buffers and uploads them."""
