"""The prefill service: computes KV and leases it out."""
