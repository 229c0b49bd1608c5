"""The public functions, one file each. `converter` re-exports them."""
