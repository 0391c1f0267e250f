"""One file per verb. The only code that imports Ray."""
