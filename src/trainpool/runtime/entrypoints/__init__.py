"""The programs of the runtime, each with a `main`, and the ending that they share."""
