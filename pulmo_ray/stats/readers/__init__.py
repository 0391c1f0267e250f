"""Crossover reader studies: the schedule, and the analysis of the reads."""
