"""What a base is: parameter names, ties, heads, settings, tokenizer and companion files."""
