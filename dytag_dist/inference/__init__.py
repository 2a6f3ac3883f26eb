"""Using a trained run: scores, recommendations and embeddings."""
