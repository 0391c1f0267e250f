"""Proof that a machine works: each path of the work against a plain one, with its rate. Nothing here needs Ray."""
