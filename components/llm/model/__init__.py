"""The model: fetched, adapted, fitted into memory, and saved."""
