"""Submit, follow and schedule runs on Vertex AI."""
