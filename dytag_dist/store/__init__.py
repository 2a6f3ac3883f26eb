"""Tables that workers share, and node memory on top of them."""
