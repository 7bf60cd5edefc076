"""What the prefill and decode services share."""
