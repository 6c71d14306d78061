"""Is a candidate worse than its baseline, and where?"""
