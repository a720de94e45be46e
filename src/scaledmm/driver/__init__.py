"""Runs a compile: the table of passes, IREE's compiler, the cache, dumps and inspection."""
