"""From a row's columns to a conversation, a pair or a labelled text."""
