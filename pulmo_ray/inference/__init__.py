"""A trained model on new slides: from bags to predictions and attention."""
