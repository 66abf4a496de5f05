"""Load, walk and edit compiled KFP pipelines."""
