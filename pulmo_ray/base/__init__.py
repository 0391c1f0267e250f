"""Records, tables, storage, devices and errors."""
