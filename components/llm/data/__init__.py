"""From files, folders and buckets to rows, and the file that holds their tokens."""
