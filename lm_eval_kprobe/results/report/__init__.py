"""The leaderboard and the page of any number of runs."""
