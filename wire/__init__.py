"""What the router and the workers agree on."""
