"""From those to examples, through chat templates and tokenizers."""
