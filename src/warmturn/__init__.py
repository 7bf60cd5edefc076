"""Warmturn, a disaggregated LLM server.

The supported interfaces are the `warmturn` command and the HTTP API. Every Python module in this
package is private and may change in any release.
"""
