"""The page at `/`: the workers, live, and a chat box."""
