"""Models that give one row for each text: embedders, classifiers and rerankers."""
