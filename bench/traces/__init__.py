"""Reads trace files, one record at a time."""
