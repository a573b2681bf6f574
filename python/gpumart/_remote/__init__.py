"""What runs in a function's container: a `worker` takes calls, and its `executor` runs them."""
