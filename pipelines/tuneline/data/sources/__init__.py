"""Files, folders and the Hub, and which of their rows belong to which split."""
