"""Config and a compiled pipeline give, for each selected task, what it will run as."""
