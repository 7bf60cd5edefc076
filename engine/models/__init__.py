"""Model families, as differences over one decoder."""
