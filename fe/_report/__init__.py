"""Reports: what a run recorded, and the pages that show it."""
