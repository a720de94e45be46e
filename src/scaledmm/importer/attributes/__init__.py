"""State that a module keeps outside its buffers, which export reads once and then holds fixed."""
