"""Check a task for Vertex AI, and build its job. Nothing here needs a network."""
