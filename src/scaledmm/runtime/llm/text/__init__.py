"""Between text and tokens, both ways. Only this needs the packages tokenizers, jinja2 and llguidance."""
