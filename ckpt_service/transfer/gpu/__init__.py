"""What saves and restores run on a GPU: copies, and kernels that gather and hash blocks."""
