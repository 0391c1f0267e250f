"""Every option, declared once and free of heavy imports."""
