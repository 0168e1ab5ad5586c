"""The Python values that a step reads, which a traced graph holds as constants."""
