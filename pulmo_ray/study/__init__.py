"""A study file, and the plan that is made from it."""
