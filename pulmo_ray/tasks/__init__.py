"""The kinds of outcome. Each has one file, and no other code tells them apart."""
