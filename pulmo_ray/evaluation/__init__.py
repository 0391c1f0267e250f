"""From predictions of any kind of task to metrics, comparisons and the sections of a report."""
