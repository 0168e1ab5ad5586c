"""What ShardedDataset is made of: the files, their formats and indexes, the order of a pass, and its reader."""
