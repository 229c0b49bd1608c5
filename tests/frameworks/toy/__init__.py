"""tinynn."""
