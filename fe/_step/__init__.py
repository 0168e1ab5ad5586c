"""Running a Network's plan on batch after batch."""
