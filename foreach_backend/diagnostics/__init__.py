"""What `explain()` reports."""
